"""The agent's side of the node-local folder that it shares with its ranks."""

import contextlib
import fcntl
import os
import shutil
import time
from pathlib import Path
from typing import cast

import msgspec
import psutil

from rankwatch.schema import agent as names
from rankwatch.schema.agent import GatewayAddress, SidecarOrder, Signal
from rankwatch_agent.store.presence import is_running

_ABANDONED_S = 24 * 3600.0


class NodeFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.socket_path = path / names.SOCKET_FILE

    def take_order(self) -> SidecarOrder | None:
        """With the order gone, a rank that finds the lock free starts another agent at once."""
        marker = self.path / names.STARTING_FILE
        try:
            order = msgspec.json.decode(marker.read_bytes(), type=SidecarOrder)
        except FileNotFoundError:
            return None
        marker.unlink()
        return order

    def has_ranks(self) -> bool:
        """Forgets those that have gone."""
        for registration in self.path.glob(f"{names.RANK_PREFIX}*"):
            pid, birth = map(int, registration.name.removeprefix(names.RANK_PREFIX).split("-"))
            with contextlib.suppress(psutil.Error):
                if names.birth(psutil.Process(pid)) == birth and is_running(pid):
                    return True
            registration.unlink(missing_ok=True)
        return False

    def leftover_requests(self) -> list[tuple[Signal, Path]]:
        """Each rank's requests in order."""
        paths = sorted(self.path.glob(f"{names.LEFT_PREFIX}*"))
        return [(cast(Signal, path.suffix[1:]), path) for path in paths]

    def gateway(self) -> GatewayAddress | None:
        try:
            return msgspec.json.decode((self.path / names.GATEWAY_FILE).read_bytes(), type=GatewayAddress)
        except FileNotFoundError:
            return None

    def remove_stale_folders(self) -> None:
        """A scheduler kills an agent together with its job, and so its folder stays."""
        for other in self.path.parent.glob("[0-9a-f]" * len(self.path.name)):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                if time.time() - other.stat().st_mtime > _ABANDONED_S:
                    descriptor = os.open(other, os.O_RDONLY)
                    stack.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(other)

    def remove(self) -> bool:
        """False when a rank has come meanwhile. It saw the lock held, and counts on this agent."""
        for path in self.path.glob("*"):
            if not path.name.startswith((names.RANK_PREFIX, names.LEFT_PREFIX)):
                path.unlink(missing_ok=True)
        try:
            self.path.rmdir()
        except OSError:
            return not self.path.exists()
        return True
