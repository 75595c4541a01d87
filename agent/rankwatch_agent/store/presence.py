"""Tells commands, on any host, whether the agent of a store is still at work."""

import contextlib
import functools
import os
import socket
import time
from pathlib import Path

import msgspec
import psutil

from rankwatch.schema.agent import PRESENCE_SUFFIX, Phase, Presence, replace_file

BEAT_S = 1.0
# An agent that cannot be looked up by its pid counts as dead after this long without a beat.
_SILENCE_S = 30.0


class PresenceWriter:
    """The writing end."""

    def __init__(self, store_path: Path) -> None:
        self._path = store_path.with_suffix(PRESENCE_SUFFIX)
        self._shown = Presence("starting")
        self._shown_s = 0.0

    def show(self, phase: Phase, is_cut_short: bool = False) -> None:
        """Call it often: it writes when the phase is new or a beat is due."""
        if phase == self._shown.phase and time.monotonic() - self._shown_s < BEAT_S:
            return
        self._shown = Presence(phase, self._shown.beat + 1, _pid_space(), os.getpid(), is_cut_short)
        self._shown_s = time.monotonic()
        # On a full disk commands still learn from the pid, or from the silence, that the agent has gone.
        with contextlib.suppress(OSError):
            replace_file(self._path, msgspec.json.encode(self._shown))


def read_presence(store_path: Path) -> Presence:
    """The phase of an agent that was killed is "done"."""
    try:
        with store_path.with_suffix(PRESENCE_SUFFIX).open("rb") as file:
            presence = msgspec.json.decode(file.read(4096), type=Presence)
            silent_s = time.time() - os.fstat(file.fileno()).st_mtime
    except (OSError, msgspec.DecodeError):
        return Presence("done")
    gone = presence.pid_space == _pid_space() and not is_running(presence.pid)
    if gone or silent_s > _SILENCE_S:
        return Presence("done", is_cut_short=_owes_verdict(presence))
    return presence


def ended_early(store_path: Path) -> bool:
    presence = read_presence(store_path)
    return presence.phase == "done" and presence.is_cut_short


def _owes_verdict(presence: Presence) -> bool:
    return presence.is_cut_short or presence.phase not in ("forwarding", "done")


def is_running(pid: int) -> bool:
    """A dying process shows as a zombie once its main thread has gone. Its last thread frees its locks."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


@functools.cache
def _pid_space() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()
