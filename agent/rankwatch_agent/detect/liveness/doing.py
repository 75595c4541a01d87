"""What a paused rank is doing, by its stack and its collectives."""

import re

from rankwatch.liveness.stacks import WAITING_CODE
from rankwatch.schema.checkpoints import LOAD, SAVE
from rankwatch.schema.liveness import EVALUATION, JOINING, START_UP, Collective, RankPause

OUTSIDE_STEPS = ("", EVALUATION, START_UP, JOINING)

_COMPILER = re.compile(
    r"/torch/_dynamo/convert_frame|/torch/_inductor/compile_|cpp_extension|/jax/_src/compiler"
)
_KERNEL_BUILD = re.compile(r"/triton/(compiler|runtime/autotuner)|/torch/_inductor/(async_compile|codecache)")
_SAVER = re.compile(r"/torch/serialization|/torch/distributed/checkpoint/|/safetensors/|/orbax/")
_SAVING = re.compile(r"(^|_)(save|upload)(?!_for_)(_|$)|(write|store)_checkpoint")
_DEBUGGER = re.compile(r"/(bdb|pdb)\.py$|/(debugpy|pydevd)")
_LAUNCHER = re.compile(r"/torch/_inductor/runtime/(static_\w+_launcher|triton_heuristics)|/triton/backends/")


def pending(pause: RankPause) -> Collective | None:
    return next((place for place in pause.collectives if not place.finished), None)


def waits(pause: RankPause) -> bool:
    """Gloo's sends and receives are not in the flight recorder, so the stack counts too."""
    if _is_compiling(pause):
        return False
    if pause.state == "silent":
        # Inductor's launcher holds the GIL while the device's queue is full.
        return any(_LAUNCHER.search(frame.file) for frame in pause.stack[:2])
    in_collective = any(WAITING_CODE.search(frame.file) for frame in pause.stack[:1])
    return pause.phase == JOINING or (
        pause.state == "still" and (in_collective or pending(pause) is not None)
    )


def is_debugged(pause: RankPause) -> bool:
    return any(_DEBUGGER.search(frame.file) for frame in pause.stack)


def work(pause: RankPause) -> str | None:
    """What a rank that is visibly at work does."""
    if _is_compiling(pause):
        return "compiling"
    saves = (_SAVER.search(frame.file) or _SAVING.search(frame.function) for frame in pause.stack)
    if pause.phase in (SAVE, LOAD) or (pause.phase in OUTSIDE_STEPS and any(saves)):
        return "loading" if pause.phase == LOAD else "saving"
    return "busy outside training" if pause.state == "moving" else None


def _is_compiling(pause: RankPause) -> bool:
    return any(_COMPILER.search(frame.file) or _KERNEL_BUILD.search(frame.file) for frame in pause.stack)
