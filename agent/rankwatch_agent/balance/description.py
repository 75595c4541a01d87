"""Costs from a layer description: head, body and tail, each with its time, count and memory."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from rankwatch_agent.balance.costs import (
    BOTH,
    COMMUNICATION,
    FULL,
    MAX_LAYERS,
    NONE,
    SELECTIVE,
    Costs,
    Layer,
)
from rankwatch_agent.balance.documents import Amount, typed
from rankwatch_agent.errors import CommandError

_MEMORY_KEYS = {
    NONE: "memory_activation",
    SELECTIVE: "memory_select_rec",
    COMMUNICATION: "memory_select_comm",
    BOTH: "memory_both_comm_select",
    FULL: "memory_recompute",
}


class _Entry(msgspec.Struct):
    type: str
    time: Amount
    nb_layer: Annotated[int, msgspec.Meta(ge=0, le=MAX_LAYERS)] = 1
    memory_parameter: Amount = 0.0
    memory_activation: Amount | None = None
    memory_select_rec: Amount | None = None
    memory_select_comm: Amount | None = None
    memory_both_comm_select: Amount | None = None
    memory_recompute: Amount | None = None
    # Labels, which no plan depends on.
    name: Any = None
    model_name: Any = None


class _Description(msgspec.Struct):
    layers_description: list[_Entry]
    stage_const_mem: Amount = 0.0
    name: Any = None
    model_name: Any = None


def described_costs(content: dict[str, Any], path: Path) -> Costs:
    description = typed(content, _Description, path)
    entries: dict[str, list[_Entry]] = {"HEAD": [], "BODY": [], "TAIL": []}
    for index, entry in enumerate(description.layers_description):
        role, place = entry.type.strip().upper(), f"{path}: layers_description[{index}]"
        if role not in entries:
            raise CommandError(f"{place} has the type {entry.type!r}; expected HEAD, BODY or TAIL")
        if role == "BODY" and entry.memory_activation is None:
            raise CommandError(f"{place} needs memory_activation, the memory without recomputation")
        if role == "BODY" and "nb_layer" not in content["layers_description"][index]:
            raise CommandError(f"{place} needs nb_layer, the number of such layers")
        entries[role].append(entry)
    if (count := sum(entry.nb_layer for entry in entries["BODY"])) > MAX_LAYERS:
        raise CommandError(f"{path}: {count} body layers are more than the limit of {MAX_LAYERS}")
    body = [layer for entry in entries["BODY"] for layer in [_body_layer(entry)] * entry.nb_layer]
    costs = Costs(_end(entries["HEAD"]), body, _end(entries["TAIL"]), description.stage_const_mem)
    if any(not entry.memory_parameter for entry in entries["BODY"]):
        costs.notes.append("a body entry has no memory_parameter, so the peaks leave out its weights")
    return costs


def _body_layer(entry: _Entry) -> Layer:
    given = {kind: getattr(entry, key) for kind, key in _MEMORY_KEYS.items()}
    activations = {kind: memory for kind, memory in given.items() if memory is not None}
    return Layer.from_total_time(entry.time, entry.memory_parameter, activations)


def _end(entries: list[_Entry]) -> Layer:
    def total(key: str) -> float:
        return float(sum((getattr(entry, key) or 0) * entry.nb_layer for entry in entries))

    return Layer.from_total_time(total("time"), total("memory_parameter"), {NONE: total("memory_activation")})
