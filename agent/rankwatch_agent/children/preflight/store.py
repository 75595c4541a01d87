"""How the nodes of a preflight talk: through a torch `TCPStore`."""

import signal
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from rankwatch_agent.preflight.cluster import StoreAddress

_POLL_S = 0.05


def connect(address: StoreAddress, timeout_s: float) -> dist.Store:
    client = dist.TCPStore(address.host, address.port, timeout=timedelta(seconds=timeout_s))
    return dist.PrefixStore(address.prefix, client)


def host(address: StoreAddress) -> None:
    # Left to itself, the store listens on every interface even when all its clients are on this machine.
    listener = socket.create_server((address.host, address.port)) if address.host == "127.0.0.1" else None
    _server = dist.TCPStore(
        address.host,
        address.port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )
    signal.pause()


def exchange(
    address: StoreAddress, put: dict[str, bytes], get: list[str], timeout_s: float
) -> dict[str, bytes]:
    """Keys that nobody has set by the deadline are left out."""
    deadline = time.monotonic() + timeout_s
    store = connect(address, timeout_s)
    for key, value in put.items():
        store.set(key, value)
    found = {}
    for key in get:
        while not (present := store.check([key])) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        if present:
            found[key] = store.get(key)
    return found
