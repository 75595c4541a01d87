"""What only a framework can say about where a rank's time goes."""

from rankwatch.schema.liveness import Collective


class Runtime:
    def compile_ns(self) -> int:
        """The running total."""
        return 0

    def collectives(self) -> list[Collective] | None:
        """Where this rank stands in each group. None while collectives advance."""
        return []

    def collective_timeout_s(self) -> float | None:
        return None
