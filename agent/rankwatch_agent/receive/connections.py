"""Accepts TCP connections within the process's limit on files, so that idle ones lock nobody out."""

import asyncio
import contextlib
import resource
import socket
import ssl
from collections.abc import AsyncIterator, Callable

_WANTED_FILES = 1 << 16
_HANDSHAKE_S = 10.0
_RETRY_S = 0.1


def file_limit() -> int:
    """Raises it as far as is allowed and of use. A login's default is often 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, most = (_WANTED_FILES if limit == resource.RLIM_INFINITY else limit for limit in (soft, hard))
    if soft < (wanted := min(most, _WANTED_FILES)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return soft


class _Connection(socket.socket):
    open_ones: dict[int, "_Connection"]

    def close(self) -> None:
        self.open_ones.pop(self.fileno(), None)
        super().close()


class Connections:
    """With half of the files in use, each new connection ends the one whose last request is oldest."""

    def __init__(self) -> None:
        self._limit = file_limit() // 2
        # By descriptor, the longest unused first.
        self._open: dict[int, _Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def note_use(self, descriptor: int) -> None:
        if connection := self._open.pop(descriptor, None):
            self._open[descriptor] = connection

    @contextlib.asynccontextmanager
    async def accepting(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> AsyncIterator[None]:
        with listener:
            # All the nodes of a large job connect at the same moment.
            listener.listen(4096)
            listener.setblocking(False)
            self._tasks.add(asyncio.create_task(self._accept(listener, protocol, tls)))
            try:
                yield
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _accept(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:
                # Something else has used up the files.
                self._end_oldest()
                await asyncio.sleep(_RETRY_S)
                continue
            if len(self._open) >= self._limit:
                self._end_oldest()
            connection = _Connection(fileno=accepted.detach())
            connection.open_ones, self._open[connection.fileno()] = self._open, connection
            self._tasks.add(task := asyncio.create_task(_serve(connection, protocol, tls)))
            task.add_done_callback(self._tasks.discard)
            # Lets an ended connection give its file back before the next is taken.
            await asyncio.sleep(0)

    def _end_oldest(self) -> None:
        if self._open:
            with contextlib.suppress(OSError):
                self._open.pop(next(iter(self._open))).shutdown(socket.SHUT_RDWR)


async def _serve(
    connection: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
) -> None:
    # A failed handshake closes the connection, and is the sender's to report.
    with contextlib.suppress(OSError):
        await asyncio.get_running_loop().connect_accepted_socket(
            protocol, connection, ssl=tls, ssl_handshake_timeout=_HANDSHAKE_S if tls else None
        )
