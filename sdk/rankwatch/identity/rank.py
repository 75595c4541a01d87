"""This process as a rank: its placement, and the resource that its telemetry carries."""

import os
import platform
import socket
import uuid
from collections.abc import Callable, Mapping

import psutil

from rankwatch.identity.launchers import launcher_placement
from rankwatch.identity.placement import Identity, Placement, Rendezvous
from rankwatch.identity.resource import TELEMETRY_SDK, configured_resource, kubernetes_attributes
from rankwatch.schema.records import LAUNCH_VARIABLE, Attribute, Axis, RankInfo


class Rank:
    def __init__(self, kernel_name: Callable[[], str]) -> None:
        self.open_rendezvous: Callable[[], Rendezvous | None] = lambda: None
        self.mesh: dict[str, Axis] = {}
        self.device = ""
        self.placement = Placement(source="unknown")
        self._locators: list[Callable[[Placement], Placement | None]] = []
        self._kernel_name = kernel_name
        self._instance_id = ""

    def add_locator(self, locator: Callable[[Placement], Placement | None]) -> None:
        """It corrects the launcher's placement from the live process group, or gives None for a process
        that is no rank, such as a data worker."""
        self._locators.append(locator)

    def use_rendezvous(self, open_rendezvous: Callable[[], Rendezvous | None]) -> None:
        self.open_rendezvous = open_rendezvous

    def set_device(self, device: str) -> None:
        self.device = device

    def set_axes(self, axes: Mapping[str, Axis]) -> None:
        """Best before the first step ends: a later change starts new series in a metrics backend."""
        self.mesh.update(axes)

    def locate(self) -> bool:
        """Returns whether this process is a rank."""
        placement = launcher_placement(os.environ)
        for locator in self._locators:
            located = locator(placement)
            if located is None:
                return False
            placement = located
        self.placement = placement
        self._instance_id = str(uuid.uuid4())
        return True

    def info(self, identity: Identity) -> RankInfo:
        placement = self.placement
        return RankInfo(
            instance_id=self._instance_id,
            host=socket.gethostname(),
            pid=os.getpid(),
            process_start_ns=int(psutil.Process().create_time() * 1e9),
            world_size=placement.world_size,
            local_rank=placement.local_rank,
            local_world_size=placement.local_world_size,
            node_rank=placement.node_rank,
            rank_source=placement.source,
            mesh=dict(self.mesh),
            device=self.device,
            kernel=self._kernel_name(),
            launch_id=os.environ.get(LAUNCH_VARIABLE, ""),
            resource=self._resource(identity),
        )

    def _resource(self, identity: Identity) -> dict[str, Attribute]:
        placement = self.placement
        ours = {
            "service.instance.id": self._instance_id,
            "host.name": socket.gethostname(),
            "process.pid": os.getpid(),
            "process.owner": psutil.Process().username(),
            "process.runtime.version": platform.python_version(),
            "rankwatch.run.id": identity.run,
            "rankwatch.run.attempt": identity.attempt,
            "dl.rank": placement.rank,
            "dl.local_rank": placement.local_rank,
            "dl.world_size": placement.world_size,
            **placement.attributes,
        }
        for name, axis in dict(self.mesh).items():
            ours[f"dl.{name}_parallel.rank"], ours[f"dl.{name}_parallel.size"] = axis.rank, axis.size
        known = {key: value for key, value in ours.items() if value is not None}
        return {**TELEMETRY_SDK, **kubernetes_attributes(), **configured_resource(), **known}
