"""Finds the first step and tensor at which two runs part, and what went first."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rankwatch.schema import tensors as scopes
from rankwatch.schema.environment import InputTensor, StepInputs
from rankwatch.tensors.fingerprint import Change, locate
from rankwatch_agent.analysis.diff.history import History, StepHistory, fingerprints

INITIAL_WEIGHTS, RANDOM_STATE, DATA, ARITHMETIC = "initial_weights", "random_state", "data", "arithmetic"

# The moments of a step, in the order in which one can affect the next.
_WEIGHTS, _RANDOM, _BATCH, _ACTIVATIONS, _LOSS, _GRADIENTS, _GRADIENT_NORM, _RATE, _UPDATED = range(9)
_SCOPES = {
    scopes.WEIGHT_BEFORE: (_WEIGHTS, "weights"),
    scopes.WEIGHT_FINAL: (_WEIGHTS, "final weights"),
    scopes.STATE_BEFORE: (_WEIGHTS, "optimizer states"),
    scopes.GRADIENT: (_GRADIENTS, "gradients"),
    scopes.WEIGHT_AFTER: (_UPDATED, "updated weights"),
    scopes.STATE_AFTER: (_UPDATED, "updated optimizer states"),
}
_HOST_GENERATORS = {"python", "numpy"}
_WEIGHTS_KEY = (scopes.WEIGHT_BEFORE, 0)
_SCALARS = ((_LOSS, "loss"), (_GRADIENT_NORM, "local gradient norm"), (_RATE, "learning rate"))


class _Sign(NamedTuple):
    """One thing that differs at one moment."""

    step: int
    moment: int
    text: str
    tensor: str | None = None
    change: Change | None = None


@dataclass(frozen=True)
class Divergence:
    first: str
    step: int
    ranks: list[int]
    # The first tensor seen to differ. Where only a loss shows the divergence, that is at a later step.
    tensor: str | None
    tensor_step: int | None
    # The last step before it whose weights were compared, and equal.
    last_equal_step: int | None
    detail: str
    # Set where a single element of a single tensor is all that differs.
    element: int | None = None
    bits: list[int] = field(default_factory=list)
    training: int = 0


class Overlap(NamedTuple):
    """How many steps both runs recorded, on the rank with the most."""

    steps: int
    with_tensors: int
    with_batch: int


def find_divergence(a: History, b: History) -> Divergence | None:
    found = [(_divergence_of(rank, a[rank], b[rank])) for rank in sorted(a.keys() & b.keys())]
    divergences = [each for each in found if each]
    if not divergences:
        return None
    earliest, first = min(divergences, key=lambda each: each[0])
    return replace(
        first, ranks=[divergence.ranks[0] for moment, divergence in divergences if moment == earliest]
    )


def overlap(a: History, b: History) -> Overlap:
    def count(rank: int) -> Overlap:
        pairs = [(a[rank][step], b[rank][step]) for step in a[rank].keys() & b[rank].keys()]
        return Overlap(
            sum(bool(x.scalars and y.scalars) for x, y in pairs),
            sum(_WEIGHTS_KEY in x.tables and _WEIGHTS_KEY in y.tables for x, y in pairs),
            sum(bool(x.inputs and x.inputs.batch and y.inputs and y.inputs.batch) for x, y in pairs),
        )

    return max(map(count, a.keys() & b.keys()), default=Overlap(0, 0, 0))


def _divergence_of(
    rank: int, a: dict[int, StepHistory], b: dict[int, StepHistory]
) -> tuple[tuple[int, int], Divergence] | None:
    steps = sorted(a.keys() & b.keys())
    signs = (sign for step in steps for sign in sorted(_signs(step, a, b), key=lambda each: each.moment))
    computed = next(signs, None)
    if computed is None:
        return None
    tensor = next((sign for sign in itertools.chain([computed], signs) if sign.tensor), None)
    drawn, is_cause = _random_sign(computed, a, b)
    lead = drawn if drawn and is_cause else computed
    started = lead.step in (min(a), min(b))
    first = {_RANDOM: RANDOM_STATE, _BATCH: DATA}.get(lead.moment, ARITHMETIC)
    if lead.moment == _WEIGHTS and started:
        first = INITIAL_WEIGHTS
    texts = [sign.text for sign in dict.fromkeys([lead, computed, drawn]) if sign]
    if tensor and tensor is not computed:
        texts.append(tensor.text if tensor.step == lead.step else f"by step {tensor.step}, {tensor.text}")
    if first == ARITHMETIC and not (a[lead.step].inputs and b[lead.step].inputs):
        texts.append("this step's batch was not fingerprinted, so data is not ruled out")
    weighed = [step for step in steps if _WEIGHTS_KEY in a[step].tables and _WEIGHTS_KEY in b[step].tables]
    change = lead.change
    return (lead.step, lead.moment), Divergence(
        first=first,
        step=lead.step,
        ranks=[rank],
        tensor=tensor.tensor if tensor else None,
        tensor_step=tensor.step if tensor else None,
        last_equal_step=max((step for step in weighed if (step, _WEIGHTS) < lead[:2]), default=None),
        detail="; ".join(texts),
        element=change.element if change else None,
        bits=list(change.bits) if change else [],
    )


def _signs(step: int, a: dict[int, StepHistory], b: dict[int, StepHistory]) -> Iterator[_Sign]:
    ours, theirs = a[step], b[step]
    for key in sorted(ours.tables.keys() & theirs.tables.keys(), key=lambda key: (key[1], "state" in key[0])):
        yield from _table_signs(step, key, ours, theirs)
    if ours.inputs and theirs.inputs:
        yield from _batch_signs(ours.inputs, theirs.inputs, a)
    if ours.scalars and theirs.scalars:
        for (moment, name), x, y in zip(_SCALARS, ours.scalars, theirs.scalars, strict=True):
            if x is not None and y is not None and not _same_number(moment, x, y):
                yield _Sign(step, moment, f"the {name} is {x:.9g} against {y:.9g}")


def _same_number(moment: int, x: float, y: float) -> bool:
    # The norm is our own sum, which kernels may round differently.
    return math.isclose(x, y, rel_tol=1e-5 if moment == _GRADIENT_NORM else 0) or (x != x and y != y)


def _table_signs(step: int, key: tuple[str, int], a: StepHistory, b: StepHistory) -> Iterator[_Sign]:
    packed_a, packed_b = ([table.packed_fingerprints for table in side.tables[key]] for side in (a, b))
    if packed_a == packed_b:
        return
    ours, theirs = fingerprints(a.tables[key]), fingerprints(b.tables[key])
    moment, what = _SCOPES.get(key[0], (_ACTIVATIONS, f"{key[0].replace('_', ' ')} tensors"))
    shared = [name for name in ours if name in theirs]
    differing = [name for name in shared if ours[name][1] != theirs[name][1]]
    if not differing:
        if key == _WEIGHTS_KEY and (alone := sorted(ours.keys() ^ theirs.keys())):
            yield _Sign(step, moment, f"only one run has {alone[0]}", alone[0])
        return
    # Backward reaches the last tensor first.
    name = differing[-1 if "gradient" in key[0] else 0]
    (info, before), (other, after) = ours[name], theirs[name]
    text = f"{len(differing)} of {len(shared)} {what} differ, first {name}"
    change = None
    if (info.dtype, info.shape) != (other.dtype, other.shape):
        text += f" ({info.dtype} {list(info.shape)} against {other.dtype} {list(other.shape)})"
    elif len(differing) == 1 and (change := locate(before, after, info.dtype, math.prod(info.shape))):
        bits = f"bit{'s' if len(change.bits) > 1 else ''} {', '.join(map(str, change.bits))}"
        text = f"of all {what}, only {name}[{change.element}] differs, in {bits}"
    yield _Sign(step, moment, text, name, change)


def _random_sign(
    effect: _Sign, a: dict[int, StepHistory], b: dict[int, StepHistory]
) -> tuple[_Sign | None, bool]:
    """The generators that may have brought `effect` about, and whether they are its likely cause."""

    def differing(step: int) -> set[str] | None:
        ours, theirs = (side[step].inputs if step in side else None for side in (a, b))
        if not (ours and theirs):
            return None
        # A generator that neither run draws from may hold anything.
        used = (
            {*ours.drawn_from, *theirs.drawn_from} & ours.random_states.keys() & theirs.random_states.keys()
        )
        return {name for name in used if ours.random_states[name] != theirs.random_states[name]}

    before = differing(effect.step - 1)
    # One that was drawn from before to no effect, as for a retry's jitter, explains nothing.
    names = (differing(effect.step) or set()) - (before or set())
    if not names or not _RANDOM < effect.moment < _RATE:
        return None, False
    # With no earlier step to tell: models draw from the framework's generators, and data code from any.
    is_cause = before is not None or effect.moment == _BATCH or not names <= _HOST_GENERATORS
    if is_cause and effect.moment != _BATCH:
        names = (names - _HOST_GENERATORS) or names
    text = f"the step draws from a different {' and '.join(sorted(names))} random state"
    return _Sign(effect.step, _RANDOM, text), is_cause


def _batch_signs(a: StepInputs, b: StepInputs, steps_of_a: dict[int, StepHistory]) -> Iterator[_Sign]:
    origins = {_origin(each) for each in a.batch} & {_origin(each) for each in b.batch}
    ours, theirs = ([each for each in side.batch if _origin(each) in origins] for side in (a, b))
    for x, y in zip(ours, theirs, strict=False):
        if x.shape != y.shape:
            yield _Sign(a.step, _BATCH, f"{x.name} has shape {list(x.shape)} against {list(y.shape)}", x.name)
            return
        if x.fingerprint != y.fingerprint:
            yield _Sign(a.step, _BATCH, f"{x.name} differs{_reordering(x, y, steps_of_a)}", x.name)
            return


def _origin(tensor: InputTensor) -> str:
    return re.split(r"\W", tensor.name)[0]


def _reordering(x: InputTensor, y: InputTensor, steps_of_a: dict[int, StepHistory]) -> str:
    # The plain sum and the XOR do not depend on where an element is.
    if x.fingerprint[::3] == y.fingerprint[::3]:
        return ": it holds the same values in another order"
    elsewhere = (number for number, step in steps_of_a.items() if step.inputs and y in step.inputs.batch)
    found = next(elsewhere, None)
    return "" if found is None else f": B has the batch that A has at step {found}, so the order differs"
