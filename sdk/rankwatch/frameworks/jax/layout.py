"""Finds which arguments and results of a compiled function are the weights, gradients and loss.

While JAX traces, the hooks note the variables that the optimizer was given. Following those through the
finished program leads to its boundary, where they can be read without changing what is compiled.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax._src.interpreters.batching import BatchTracer
from jax._src.interpreters.partial_eval import DynamicJaxprTracer
from jax.extend.core import ClosedJaxpr, Jaxpr, Var

from rankwatch.frameworks.update_steps import Named, free_prefix

WEIGHTS, GRADIENTS, LOSS, COUNT = "weights", "gradients", "loss", "count"
_MAX_NOTES = 256
# What comes out of these is the tensor that went in, or its fallback after a skipped update.
_PASSING = {
    *("broadcast_in_dim", "convert_element_type", "copy", "device_put", "optimization_barrier", "pvary"),
    *("reshape", "reshard", "select_n", "sharding_constraint", "squeeze", "stop_gradient"),
}

# A name, and a position among the flattened arguments or results.
Positions = list[tuple[str, int]]


class Note(NamedTuple):
    role: str
    variables: list[tuple[str, Var]]
    # The weights after the update.
    updated: list[tuple[str, Var]]
    accumulates: int


@dataclass
class Layout:
    updates: bool = False
    weights_in: Positions = field(default_factory=list)
    weights_out: Positions = field(default_factory=list)
    gradients_in: Positions = field(default_factory=list)
    gradients_out: Positions = field(default_factory=list)
    count_in: int | None = None
    loss_out: int | None = None
    accumulates: int = 1
    # Tells the model from others, also when several functions update it.
    key: tuple[str, ...] = ()


class Notes:
    def __init__(self) -> None:
        self.made = 0
        self._notes: deque[Note] = deque(maxlen=_MAX_NOTES)

    def add(self, role: str, tracers: Named, updated: Named = (), accumulates: int = 1) -> None:
        self.made += 1
        self._notes.append(Note(role, _variables(tracers), _variables(updated), accumulates))

    def layout(self, traced: Any) -> Layout | None:
        """None for a function that has no part in training."""
        if not self._notes:
            return None
        jaxpr = traced.jaxpr.jaxpr
        present = set(_all_variables(jaxpr))
        notes = [
            note
            for note in list(self._notes)
            if any(variable in present for _, variable in note.updated or note.variables)
        ]
        if not notes:
            return None
        boundary = _Boundary(jaxpr, traced.in_tree.num_leaves)
        layout = Layout(accumulates=max(note.accumulates for note in notes))
        for note in notes:
            boundary.place(note, layout)
        if layout.updates and layout.loss_out is None:
            layout.loss_out = _named_loss(traced.out_info)
        layout.key = tuple(f"{name} {boundary.arguments[at].aval}" for name, at in layout.weights_in)
        return layout


class _Boundary:
    def __init__(self, jaxpr: Jaxpr, argument_count: int) -> None:
        self._jaxpr = jaxpr
        # Constants may come first.
        self.arguments = jaxpr.invars[len(jaxpr.invars) - argument_count :]
        self._origins = _follow(jaxpr, {variable: at for at, variable in enumerate(self.arguments)})

    def place(self, note: Note, layout: Layout) -> None:
        given = [(name, self._origins[each]) for name, each in note.variables if each in self._origins]
        if note.role == WEIGHTS:
            returned = self._results(note.updated)
            # An inner update, as in meta-learning, gives no new weights to the caller.
            if returned or (given and self._returns_the_like_of(given)):
                layout.updates = True
                fresh = [(name, at) for name, at in given if at not in dict(layout.weights_in).values()]
                prefix = free_prefix(dict(fresh), set(dict(layout.weights_in)))
                layout.weights_in += [(prefix + name, at) for name, at in fresh]
                layout.weights_out += [(prefix + name, at) for name, at in returned]
        elif note.role == GRADIENTS:
            prefix = free_prefix(dict(note.variables), set(dict(layout.gradients_in + layout.gradients_out)))
            layout.gradients_in += [(prefix + name, at) for name, at in given]
            if not given:
                layout.gradients_out += [(prefix + name, at) for name, at in self._results(note.variables)]
        elif note.role == COUNT and given and layout.count_in is None:
            layout.count_in = given[0][1]
        elif note.role == LOSS and layout.loss_out is None:
            layout.loss_out = next((at for _, at in self._results(note.variables)), None)

    def _results(self, variables: Sequence[tuple[str, Var]]) -> Positions:
        names = _follow(self._jaxpr, {variable: name for name, variable in variables})
        found: dict[str, int] = {}
        for at, result in enumerate(self._jaxpr.outvars):
            if isinstance(result, Var) and result in names:
                found.setdefault(names[result], at)
        return [(name, found[name]) for name, _ in variables if name in found]

    def _returns_the_like_of(self, given: Positions) -> bool:
        wanted = Counter(self.arguments[at].aval.shape for _, at in given)
        return wanted <= Counter(result.aval.shape for result in self._jaxpr.outvars)


def _follow(jaxpr: Jaxpr, seeds: dict[Var, Any]) -> dict[Var, Any]:
    """Hands each seed's label on to the variables that stand for the same tensor later in the program."""
    labels = dict(seeds)

    def label(atom: Any) -> Any:
        return labels.get(atom) if isinstance(atom, Var) else None

    def hand_on(value: Any, variable: Var) -> None:
        # One inner program can serve many calls, so the labels of the last call must go.
        if value is None and variable not in seeds:
            labels.pop(variable, None)
        elif variable not in seeds:
            labels[variable] = value

    def walk(program: Jaxpr) -> None:
        for equation in program.eqns:
            for inner in _inner_programs(equation):
                # A loop's constants and a branch's index come first.
                for given, taken in zip(reversed(equation.invars), reversed(inner.invars), strict=False):
                    hand_on(label(given), taken)
                for variable in equation.outvars if equation.primitive.name != "cond" else ():
                    hand_on(None, variable)
                walk(inner)
                if len(inner.outvars) == len(equation.outvars):
                    for made, received in zip(inner.outvars, equation.outvars, strict=True):
                        hand_on(label(received) if label(made) is None else label(made), received)
            if equation.primitive.name not in _PASSING:
                continue
            if len(equation.invars) == len(equation.outvars):
                for given, made in zip(equation.invars, equation.outvars, strict=True):
                    hand_on(label(given) if given.aval.size == made.aval.size else None, made)
            elif equation.primitive.name == "select_n":
                choices = (label(choice) for choice in equation.invars[1:])
                hand_on(next((each for each in choices if each is not None), None), equation.outvars[0])

    walk(jaxpr)
    return labels


def _inner_programs(equation: Any) -> Iterator[Jaxpr]:
    for name in ("jaxpr", "call_jaxpr", "body_jaxpr", "branches"):
        value = equation.params.get(name)
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(each, ClosedJaxpr | Jaxpr):
                yield getattr(each, "jaxpr", each)


def _all_variables(jaxpr: Jaxpr) -> Iterable[Var]:
    yield from jaxpr.invars
    for equation in jaxpr.eqns:
        yield from equation.outvars
        for inner in _inner_programs(equation):
            yield from _all_variables(inner)


def _variables(tracers: Named) -> list[tuple[str, Var]]:
    found = []
    for name, value in tracers:
        # Under vmap, one tracer wraps another.
        while isinstance(value, BatchTracer):
            value = value.val
        if isinstance(value, DynamicJaxprTracer):
            # JAX 0.6 keeps the variable in the trace.
            held = value.val if "val" in value.__slots__ else value._trace.frame.tracer_to_var[id(value)]
            if isinstance(held, Var):
                found.append((name, held))
    return found


def _named_loss(results: Any) -> int | None:
    for at, (path, result) in enumerate(jax.tree.leaves_with_path(results)):
        if jax.tree_util.keystr(path[-1:], simple=True) == "loss" and result.shape == ():
            return at
    return None
