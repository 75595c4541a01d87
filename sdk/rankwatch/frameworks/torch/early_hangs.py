"""Watches a process from `init_process_group` until it becomes a rank.

Nothing is started or written unless it, or a peer, waits in one collective call for long. A stand-in then
gives the agent a progress page. The session stays as it is, since its run and thread are not known yet.
"""

import contextlib
import datetime
import inspect
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.distributed as dist

from rankwatch.frameworks.torch import process_group
from rankwatch.frameworks.torch.patching import observed
from rankwatch.frameworks.torch.replicas import in_process_group
from rankwatch.frameworks.torch.runtime import TorchRuntime
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.identity.live_placement import placed_by_runtime
from rankwatch.identity.placement import Placement, Rendezvous
from rankwatch.liveness.limit import pause_limit_s
from rankwatch.liveness.page import PHASE, PHASE_CODES, PROGRESS_NS, THREAD
from rankwatch.liveness.stacks import WAITING_CODE
from rankwatch.liveness.uncaught import is_interactive
from rankwatch.probes.progress import Progress
from rankwatch.safety.guard import guarded
from rankwatch.safety.patching import replace
from rankwatch.schema.liveness import JOINING, START_UP
from rankwatch.session.recorder import Recorder
from rankwatch.settings.liveness import HANG_SECONDS

PART = "watching the start-up"
# In the job's store: since when a rank has been waiting, in nanoseconds. Empty while none is.
_KEY = "rankwatch/waiting"
_LOOK_S = 0.5


class _Runtime(TorchRuntime):
    asked_timeout_s: float | None = None

    def collective_timeout_s(self) -> float | None:
        return super().collective_timeout_s() or self.asked_timeout_s


class _PageOnly(Progress):
    # They are left for the rank that this process may still become.
    takes_signals = False


class EarlyWatch:
    def __init__(self, session: Recorder) -> None:
        self._session = session
        self._runtime = _Runtime()
        self._thread_id = 0
        self._asked: dict[str, Any] = {}
        self._is_joining = self._is_trainer = False
        self._stand_in: Recorder | None = None

    def install(self) -> None:
        if not dist.is_available():
            return
        self._signature = inspect.signature(dist.init_process_group)
        wrapper = observed(dist.init_process_group, PART, self._on_join)
        for module in (dist.device_mesh, dist, dist.distributed_c10d):
            replace(module, "init_process_group", wrapper)

    def _on_join(self, *args: Any, **kwargs: Any) -> Callable[[Any], None] | None:
        if self._thread_id or not self._is_wanted() or is_interactive():
            return None
        with contextlib.suppress(TypeError):
            self._asked = dict(self._signature.bind(*args, **kwargs).arguments)
        if isinstance(timeout := self._asked.get("timeout"), datetime.timedelta):
            self._runtime.asked_timeout_s = timeout.total_seconds()
        # The user's store must not outlive the user's use of it.
        self._asked = {name: self._asked.get(name) for name in ("rank", "world_size")}
        self._is_trainer = any("transformers/training_args" in file for file in _files(sys._getframe()))
        self._thread_id, self._is_joining = threading.get_ident(), True
        # Imported here, since our threads import nothing.
        __import__("rankwatch.export.exporter")
        threading.Thread(target=guarded(PART)(self._run), name="rankwatch-start-up", daemon=True).start()
        return lambda _: setattr(self, "_is_joining", False)

    def _is_wanted(self) -> bool:
        return self._session.is_open and self._session.exporter is None

    def _run(self) -> None:
        call, since_ns, peers_since_ns, has_told, next_read_s = None, 0, 0, False, 0.0
        try:
            while self._is_wanted() and (
                self._is_joining or (in_process_group() and dist.get_world_size() > 1)
            ):
                limit_s = pause_limit_s(
                    self._session.settings[HANG_SECONDS], self._runtime.collective_timeout_s(), None
                )
                if (now := self._waiting_call()) != call:
                    call, since_ns = now, time.time_ns()
                is_overdue = call is not None and time.time_ns() - since_ns > limit_s / 2 * 1e9
                is_overdue = is_overdue and not self._runs_inference()
                if is_overdue != has_told:
                    has_told, peers_since_ns = is_overdue, 0
                    self._tell_peers(str(since_ns) if is_overdue else "")
                elif call is None and time.monotonic() >= next_read_s:
                    peers_since_ns = self._ask_peers()
                    next_read_s = time.monotonic() + limit_s / 8
                self._report(since_ns if is_overdue else peers_since_ns)
                time.sleep(_LOOK_S)
        finally:
            self._report(0)

    def _waiting_call(self) -> object:
        """None outside torch.distributed. The agent tells a loop of calls from a long one."""
        frame = sys._current_frames().get(self._thread_id)
        if frame is None or not (self._is_joining or WAITING_CODE.search(frame.f_code.co_filename)):
            return None
        return JOINING if self._is_joining else (id(frame), frame.f_lineno)

    def _runs_inference(self) -> bool:
        """Workers of a server wait in a collective for as long as no request comes."""
        source = torch_source(self._session)
        if source.optimizers or self._is_trainer:
            return False
        modules = (reference() for reference in source.registry.changed.valuerefs())
        return any(module is not None and not vars(module).get("training", True) for module in modules)

    def _tell_peers(self, text: str) -> None:
        with contextlib.suppress(RuntimeError, ValueError):
            if store := _own_client():
                store.write(_KEY, text)

    def _ask_peers(self) -> int:
        with contextlib.suppress(RuntimeError, ValueError):
            store = process_group.open_rendezvous()
            return int((store and store.read(_KEY)) or 0)
        return 0

    def _report(self, since_ns: int) -> None:
        """0: nobody waits."""
        if self._stand_in and not since_ns:
            self._stand_in.withdraw()
            self._stand_in = None
        elif since_ns and not self._stand_in:
            stand_in = self._stand_in = Recorder(self._session.settings)
            stand_in.runtime = self._runtime
            stand_in.rank.add_locator(self._locate)
            stand_in.rank.use_rendezvous(_own_client)
            stand_in.add_probes("last", [_PageOnly])
            stand_in.start()
            words = stand_in.progress
            words[THREAD], words[PROGRESS_NS] = self._thread_id, min(since_ns, time.time_ns())
            words[PHASE] = PHASE_CODES[JOINING if self._is_joining else START_UP]

    def _locate(self, launcher: Placement) -> Placement | None:
        rank, world_size = self._asked["rank"], self._asked["world_size"]
        if self._is_joining and isinstance(rank, int) and isinstance(world_size, int) and rank >= 0:
            return placed_by_runtime(launcher, rank, world_size)
        return process_group.locate(launcher)


def _own_client() -> Rendezvous | None:
    """The job's own is taken while the job waits in the store, as in `new_group`."""
    return process_group.open_rendezvous(apart=True)


def _files(frame: FrameType | None) -> list[str]:
    files = []
    while frame:
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    return files
