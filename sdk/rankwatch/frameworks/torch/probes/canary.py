"""Multiplies two matrices with a known answer on the rank's device, once, as training starts."""

import torch

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.schema.integrity import CanaryResult
from rankwatch.schema.records import Record
from rankwatch.schema.steps import DETAILS
from rankwatch.session.probe import Probe
from rankwatch.session.step import Step
from rankwatch.tensors import capturing
from rankwatch.tensors.device import NO_MEMORY, HostCopy
from rankwatch.tensors.known_answer import KnownProduct
from rankwatch.tensors.torch_tensors import unobserved
from rankwatch.tensors.watched import dtype_name

_CHECK = "known-answer product"
# On a GPU, enough tiles to reach every multiprocessor.
_SIZES = {"cpu": 256, "cuda": 2048}
_HALF_PRECISION = {torch.bfloat16, torch.float16}


class Canary(Probe):
    name = "canary"
    work = DETAILS
    _has_run = False

    def step_end(self, step: Step) -> None:
        # By the end of the first step the model is on its device, and the libraries are loaded.
        if self._has_run or capturing():
            return
        self._has_run = True
        parameters = [
            each for place in torch_source(self.recorder).places if (each := place.parameter()) is not None
        ]
        device = parameters[0].device if parameters else None
        if device is None or device.type not in _SIZES:
            self.recorder.coverage.miss(_CHECK, "it runs only where the model is on a CPU or a CUDA device")
            return
        # Where a CPU lacks half precision, its emulation is slow and the job does not use it.
        halves = _HALF_PRECISION & (
            {each.dtype for each in parameters} if device.type == "cpu" else _HALF_PRECISION
        )
        try:
            self._multiply(KnownProduct(_SIZES[device.type]), device, {torch.float32, *halves})
        except torch.cuda.OutOfMemoryError:
            self.recorder.coverage.miss(_CHECK, NO_MEMORY)
        else:
            self.recorder.coverage.count(_CHECK)

    def _multiply(self, known: KnownProduct, device: torch.device, dtypes: set[torch.dtype]) -> None:
        with unobserved():
            factors = [torch.from_numpy(each) for each in (known.left, known.right)]
            if device.type != "cpu":
                # A copy from pageable memory would wait for the stream.
                factors = [each.pin_memory().to(device, non_blocking=True) for each in factors]
            left, right = factors
            for dtype in sorted(dtypes, key=str):
                product = torch.matmul(left.to(dtype), right.to(dtype))
                self._queue(known, HostCopy(product.float(), are_ours=True), str(device), dtype_name(dtype))

    def _queue(self, known: KnownProduct, product: HostCopy, device: str, dtype: str) -> None:
        def build() -> list[Record]:
            wrong = known.first_wrong(product.arrays()[0])
            return [CanaryResult(device=device, dtype=dtype, wrong=str(wrong) if wrong else None)]

        self.recorder.queue.put(Deferred(product.ready, build))
