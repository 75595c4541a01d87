"""Where a save stands in a training, by its name, its content and its time, and which of two is later."""

import re
from dataclasses import dataclass, field

from rankwatch.checkpoint.names import COUNT, count_of, named_step

_DATE = re.compile(
    r"(?<!\d)(?<!step[-_=])(?<!iter[-_=])(20\d\d)([-_.]?)(0[1-9]|1[0-2])\2(0[1-9]|[12]\d|3[01])"
    r"(?:[-_T .]{0,2}([01]\d|2[0-3])[-_:.h]?([0-5]\d)(?:[-_:.m]?([0-5]\d))?)?(?!\d)"
)
# Which of the first two is the month is not known.
_YEAR_LAST = re.compile(r"(?<!\d)[0-3]?\d([-_.])[0-3]?\d\1(20[2-9]\d)(?!\d)")
# Epochs and steps may start again in each.
_STAGE = re.compile(r"(?<![a-z])(?:stage|phase|task|round|cycle)[-_=]?(\d{1,9})(?!\d)", re.IGNORECASE)
_EPOCH = re.compile(r"(?:epochs?|(?<![a-z])ep?)[-_=]?(\d{1,18})(?!\d)", re.IGNORECASE)
_PART_EPOCH = re.compile(r"epochs?[-_=]?(\d{1,9}\.\d{1,18})", re.IGNORECASE)
_RANK = re.compile(r"(?:rank|shard|part)[-_=]?\d+|-\d{5}-of-\d{5}", re.IGNORECASE)
# A loss or a rate, a model's size or a number format says nothing of the order.
_FIGURE = re.compile(r"(?<![\d.])\d+\.\d+(?![\dkKMBT])(e-?\d+)?|\de-\d+|(?:fp|bf|int)\d+|\.h5$")
_COUNT = re.compile(COUNT)
# Lightning's step does not start again with each epoch.
_LIGHTNING = re.compile(r"epoch=\d+-step=\d+.*\.ckpt")
_SAYS_LAST = re.compile(r"last|latest|final", re.IGNORECASE)
# Files that are copied together get times this close, in any order.
_ALIKE_NS = 1_000_000_000


@dataclass
class Marks:
    epoch: float | None = None
    step: int | None = None
    # The step counts through all epochs.
    is_global: bool = False

    def compared(self, other: "Marks") -> int:
        epochs, steps = _sign(self.epoch, other.epoch), _sign(self.step, other.step)
        return (steps or epochs) if self.is_global and other.is_global else (epochs or steps)


@dataclass
class Position:
    name: str
    modified_ns: int
    inside: Marks = field(default_factory=Marks)

    def __post_init__(self) -> None:
        stem = self.name.partition(".orbax-checkpoint-tmp")[0]
        plain = _RANK.sub("", _FIGURE.sub("", stem))
        date = _DATE.search(self.name)
        self.date = int("".join(date[at] or "00" for at in (1, 3, 4, 5, 6, 7))) if date else None
        year, stage = _YEAR_LAST.search(stem), _STAGE.search(stem)
        self.year = int(year[2]) if year and not date else None
        self.stage = int(stage[1]) if stage else None
        epochs = _PART_EPOCH.findall(stem) or _EPOCH.findall(plain)
        self.named = Marks(
            float(epochs[-1]) if epochs else None,
            named_step(_DATE.sub("", stem)),
            bool(_LIGHTNING.search(self.name)),
        )
        self.numbers = tuple(count_of(text) for text in _COUNT.findall(plain))
        # Equal for the saves that one line of code writes, and with `part`, for one rank's.
        self.series = _COUNT.sub("#", plain)
        self.part = self.series + "".join(_RANK.findall(self.name))
        # Not such as 125M, which beside another series may be a model's size.
        self._alone = re.findall(r"(?<![\dA-Za-z])\d{1,18}(?![\dA-Za-z])", _DATE.sub("", plain))

    @property
    def moment(self) -> object:
        """Equal for the files of one save. None for a name without a number."""
        marks = tuple(mark for mark in (self.named.epoch, self.named.step) if mark is not None)
        return (*filter(None, [self.date, self.stage]), *marks) if marks else self.numbers or None

    @property
    def known(self) -> Marks:
        inside, named = self.inside, self.named
        step = named.step if inside.step is None else inside.step
        if step is None and named.epoch is None and len(self._alone) == 1:
            step = count_of(self._alone[0])
        epoch = inside.epoch if named.epoch is None else named.epoch
        return Marks(epoch, step, inside.is_global or named.is_global)


def later(one: Position, other: Position) -> int:
    """Positive if `one` is the later. Times count last, since copies change them."""
    by_time = _sign(one.modified_ns, other.modified_ns)
    if found := _by_order(one, other):
        return found
    if one.series == other.series and one.numbers != other.numbers:
        # Numbers that point both ways may be a day before a month, or a score.
        by_numbers = 1 if one.numbers > other.numbers else -1
        return (_clearly_by_time(one, other) or by_numbers) if _point_both_ways(one, other) else by_numbers
    if one.moment is not None and one.moment == other.moment:
        return 0
    if _is_placed(one) != _is_placed(other):
        loose, way = (other, -1) if _is_placed(one) else (one, 1)
        return way if _SAYS_LAST.search(loose.name) and by_time != -way else -way
    says_last = _sign(*(bool(_SAYS_LAST.search(each.name)) for each in (one, other)))
    return _clearly_by_time(one, other) or says_last or by_time


def doubt(chosen: Position, other: Position) -> str | None:
    """What speaks for `other` being later than the one that was put first."""
    if (
        chosen.moment is not None
        and chosen.moment == other.moment
        and not _sign(other.inside.step, chosen.inside.step)
    ):
        return None
    if _by_period(chosen, other) > 0 and _clearly_by_time(chosen, other) > 0:
        return None
    if other.inside.compared(chosen.inside) > 0 and not _is_within_an_epoch(chosen, other):
        return "its content is of a later step"
    if other.named.compared(chosen.named) > 0 or (
        other.series == chosen.series and other.numbers > chosen.numbers and other.named == chosen.named
    ):
        return "its name says that it is later"
    if _sign(other.named.epoch, chosen.named.epoch) > 0:
        return "its name has a later epoch"
    is_level = chosen.known.step is not None and chosen.known.step == other.known.step
    if _clearly_by_time(other, chosen) > 0 and not is_level and "best" not in other.name:
        return "it was written later, as after a copy or a new start in the same folder"
    if _SAYS_LAST.search(other.name) and not _is_placed(other):
        return "its name says that it is the last"
    is_open = (
        chosen.series != other.series or chosen.numbers == other.numbers or _point_both_ways(chosen, other)
    )
    are_numbered = all(re.search(r"\d", each.name) and "best" not in each.name for each in (chosen, other))
    if (
        is_open
        and are_numbered
        and not (is_level or _by_order(chosen, other) or _clearly_by_time(chosen, other))
    ):
        return "neither their names nor their times tell the order"
    return None


def _by_period(one: Position, other: Position) -> int:
    # Beside a named epoch or step, such numbers are seldom a date.
    is_dated = one.series == other.series and one.named == Marks()
    return (_sign(one.year, other.year) if is_dated else 0) or _sign(one.stage, other.stage)


def _by_order(one: Position, other: Position) -> int:
    return _sign(one.date, other.date) or _by_period(one, other) or _by_marks(one, other)


def _point_both_ways(one: Position, other: Position) -> bool:
    return {-1, 1} <= {_sign(*pair) for pair in zip(one.numbers, other.numbers, strict=False)}


def _by_marks(one: Position, other: Position) -> int:
    if one.inside.is_global and other.inside.is_global:
        return one.inside.compared(other.inside) or one.named.compared(other.named)
    return one.known.compared(other.known) or one.named.compared(other.named)


def _is_within_an_epoch(one: Position, other: Position) -> bool:
    return not one.inside.is_global and _sign(one.named.epoch, other.named.epoch) > 0


def _is_placed(position: Position) -> bool:
    known = position.known
    return (position.date, known.epoch, known.step) != (None, None, None) or (
        bool(position.numbers) and not _SAYS_LAST.search(position.name)
    )


def _clearly_by_time(one: Position, other: Position) -> int:
    gap_ns = one.modified_ns - other.modified_ns
    return _sign(gap_ns, 0) if abs(gap_ns) >= _ALIKE_NS else 0


def _sign(one: float | None, other: float | None) -> int:
    return 0 if one is None or other is None else (one > other) - (one < other)
