"""Chooses the stretches of steps in which the loop's events are recorded."""

OPENING_STEPS = 64
# Long enough for any rule that counts updates in a row.
LONG_STEPS, SHORT_STEPS = 24, 4
# A long stretch begins at each power of two up to this step, and then at its multiples.
_PERIOD = 2048
# Stretches that the job's own doings set off take one step in this many, once their savings are spent.
_STEPS_PER_CREDIT, _MOST_CREDIT = 64, 192
# Inner loops make an optimizer for a few steps each, and must not each get an opening.
_STEPS_BETWEEN_OPENINGS = 16


class Window:
    """Counts in the steps that the process has done, so ranks line up."""

    def __init__(self) -> None:
        # Hooks read this, and do no more while it is false.
        self.is_open = True
        # The step at whose start `advance` has work.
        self.next_step = 0
        self._until = OPENING_STEPS
        self._opened_at = self._credited_at = 0
        self._credit = float(_MOST_CREDIT)

    def open_anew(self, now: int) -> None:
        """For a new optimizer."""
        if now - self._opened_at >= _STEPS_BETWEEN_OPENINGS:
            self._credit, self._until = _MOST_CREDIT, now + OPENING_STEPS
        self._opened_at = now
        self.open_step(now)

    def open_step(self, now: int) -> None:
        self._until = max(self._until, now + 1)
        self.is_open, self.next_step = True, now

    def ask(self, now: int, steps: int) -> None:
        """For that many steps, if they can be paid for."""
        self._credit = min(self._credit + (now - self._credited_at) / _STEPS_PER_CREDIT, _MOST_CREDIT)
        self._credited_at = now
        if 0 < (more := now + steps - max(self._until, now)) <= self._credit:
            self._credit -= more
            self._until = now + steps
            self.open_step(now)

    def advance(self, now: int) -> None:
        age = now - self._opened_at
        period = min(1 << max(age - 1, 2 * OPENING_STEPS).bit_length(), _PERIOD)
        if age and not age % period:
            self._until = max(self._until, now + LONG_STEPS)
        self.is_open = now < self._until
        self.next_step = now if self.is_open else now + period - age % period
