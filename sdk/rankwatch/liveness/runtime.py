"""What only a framework can say about where a rank's time goes."""

from collections.abc import Callable, Iterable

from rankwatch.schema.liveness import Collective, DevicePlace


class Runtime:
    _place: Callable[[], DevicePlace | None] | None = None

    def compile_ns(self) -> int:
        """The running total."""
        return 0

    def collectives(self) -> list[Collective] | None:
        """Where this rank stands in each group. None while collectives advance."""
        return []

    def is_in_collective(self, files: Iterable[str]) -> bool:
        """Whether a thread waits for other ranks, by the files of its stack, innermost first."""
        return False

    def collective_timeout_s(self) -> float | None:
        return None

    def follow_device(self, place: Callable[[], DevicePlace | None]) -> None:
        self._place = place

    def device_place(self) -> DevicePlace | None:
        return self._place() if self._place else None
