"""Which training a model belongs to. Models that share a part, such as a layer, belong to one."""

import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

# Past this many, as in meta-learning, later ones count as the training under way.
_MAX_TRAININGS = 1000


class TrainingParts:
    """It keeps no part alive."""

    def __init__(self) -> None:
        self._parts: dict[int, weakref.WeakValueDictionary[int, Any]] = defaultdict(
            weakref.WeakValueDictionary
        )
        self._count = 1

    def assign(self, parts: Mapping[int, Any], current: int, may_be_new: bool) -> int:
        """`parts` are by id."""
        training = next((of for of, known in self._parts.items() if any(key in known for key in parts)), None)
        if training is None:
            training = current
            if parts and may_be_new and self._count < _MAX_TRAININGS:
                training, self._count = self._count, self._count + 1
        self._parts[training].update(parts)
        return training

    def has(self, training: int, part_id: int) -> bool:
        return part_id in self._parts[training]

    def merge(self, training: int, into: int) -> None:
        self._parts[into].update(self._parts.pop(training, {}))
