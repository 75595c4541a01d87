"""Reports this rank's mesh, and the settings of the ways in which its model is sharded."""

import torch

from rankwatch.frameworks.torch.layout import Framework
from rankwatch.frameworks.torch.replicas import in_process_group
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.safety.guard import guarded
from rankwatch.schema.steps import DETAILS
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step


class Topology(Probe):
    name = "topology"
    work = DETAILS

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._source = torch_source(recorder)
        self._source.on_refresh.append(guarded(self.part)(self._report))
        self._reported: dict[str, Framework] = {}

    def before_first_update(self, step: Step) -> None:
        if not self.recorder.steps_in_training:
            # Wrappers finish setting themselves up in the first pass.
            self._source.invalidate()
            self._source.refresh()

    def before_save(self) -> None:
        self._report()

    def _report(self) -> None:
        source = self._source
        layouts = [layout for layout in source.layouts if layout.wrapper is not None]
        if in_process_group():
            # The outermost layout has the say, and a mesh whose dimensions have names has the last word.
            for axes in (
                *(guarded(each.part)(each.axes)() for each in reversed(layouts)),
                source.meshes.axes(),
            ):
                self.recorder.rank.set_axes(axes or {})
        # Of FSDP's many layouts the middle one is a layer, which is typical where the root and head are not.
        kinds = dict.fromkeys(map(type, layouts))
        of_each_kind = ([layout for layout in layouts if type(layout) is kind] for kind in kinds)
        typical = (alike[len(alike) // 2] for alike in of_each_kind)
        found = [guarded(layout.part)(layout.framework)() for layout in typical]
        for framework in (*filter(None, found), *self._without_layout()):
            if self._reported.get(framework.name) != framework:
                self._reported[framework.name] = framework
                self.recorder.record_framework(*framework)

    def _without_layout(self) -> list[Framework]:
        found = []
        if self._source.meshes:
            found.append(Framework("dtensor", torch.__version__, {"meshes": self._source.meshes.shapes()}))
        for optimizer in list(self._source.optimizers.values()):
            if type(optimizer).__name__ == "ZeroRedundancyOptimizer" and hasattr(optimizer, "optim"):
                config = {
                    "optimizer": type(optimizer.optim).__name__,
                    "partition_count": optimizer.world_size,
                    "parameters_as_bucket_view": optimizer.parameters_as_bucket_view,
                }
                found.append(Framework("zero_redundancy_optimizer", torch.__version__, config))
        return found
