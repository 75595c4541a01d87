"""What only a framework can say about where a rank's time goes."""

from collections.abc import Callable

from rankwatch.schema.liveness import Collective, DevicePlace


class Runtime:
    _place: Callable[[], DevicePlace | None] | None = None

    def compile_ns(self) -> int:
        """The running total."""
        return 0

    def collectives(self) -> list[Collective] | None:
        """Where this rank stands in each group. None while collectives advance."""
        return []

    def collective_timeout_s(self) -> float | None:
        return None

    def follow_device(self, place: Callable[[], DevicePlace | None]) -> None:
        self._place = place

    def device_place(self) -> DevicePlace | None:
        return self._place() if self._place else None
