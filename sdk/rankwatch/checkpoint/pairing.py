"""Chooses what is compared of two checkpoints, and gives it the same names on both sides."""

import re
from collections import Counter

from rankwatch.checkpoint.layouts import layout_of
from rankwatch.checkpoint.names import COMPANION, LOGS, NOTES
from rankwatch.checkpoint.other_values import Leaf, Value, bytes_of, other_values
from rankwatch.checkpoint.report import counted, some
from rankwatch.checkpoint.survey import Survey
from rankwatch.checkpoint.tensors import Extent, Tensor

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.|^(module\.)+")
# The keys under which training code keeps a model. Any other leading key is taken for a part of the model.
_HOLDS_A_MODEL = re.compile(
    r"\w*(model|state_dict|state|net(work)?|module|weights|params)\w*|app|sd|transformer|default"
)
_PREFIX_DEPTH = 3


def contents_of(survey: Survey) -> tuple[dict[str, Leaf], set[str]]:
    """The weights of the outermost layout that has any, or else the tensors of all files.

    With them come the other values of the same files, and the names of those files.
    """
    found: dict[str, dict[str, Leaf]] = {}
    covered: set[str] = set()
    for directory in survey.directories() if survey.target.file is None else ():
        inside_another = any(not path or directory.path.startswith(path + "/") for path in found)
        if not inside_another and (layout := layout_of(directory)) and (tensors := layout.tensors(directory)):
            found[directory.path] = dict(tensors)
            files = {piece.extent.file for tensor in tensors.values() for piece in tensor.pieces}
            if layout.FORMAT == "dcp":
                files = {directory.join(name) for name in directory.files if name.endswith(".distcp")}
            covered |= files
            if layout.FORMAT in ("dcp", "huggingface"):
                for file in sorted(files):
                    found[directory.path] = other_values(survey, file) | found[directory.path]
    if not found:
        names = [
            name
            for name, one in survey.contents.items()
            if one.tensors or one.format == "torch" or one.has_unlisted
        ]
        for name in [name for name in names if not COMPANION.search(name)] or names:
            found[name] = other_values(survey, name) | survey.contents[name].tensors
        covered = set(found)
    counts = Counter(name for tensors in found.values() for name in tensors if "(metadata)" not in name)
    is_ambiguous = any(count > 1 for count in counts.values())
    leaves = {
        f"{path}:{name}" if is_ambiguous else name: tensor
        for path, tensors in found.items()
        for name, tensor in tensors.items()
    }
    return leaves, covered


def files_of(survey: Survey) -> dict[str, Leaf]:
    """Of a format that we do not read: each file as a tensor of bytes."""
    return {
        "(the file)" if survey.target.file else name: bytes_of(Extent(name, 0, entry.size_bytes, name))
        for name, entry in survey.entries.items()
        if not LOGS.search(name)
    }


def add_other_files(
    surveys: list[Survey], covered: tuple[set[str], ...], sides: tuple[dict[str, Leaf], ...], notes: list[str]
) -> None:
    """Those beside the weights, where both sides have them. A sharded layout's files depend on the ranks."""
    rests = [
        [
            name
            for name in survey.entries
            if name not in done and not (LOGS.search(name) or NOTES.search(name))
        ]
        for survey, done in zip(surveys, covered, strict=True)
    ]
    is_sharded = any(survey.format in ("megatron", "deepspeed", "orbax", "dcp") for survey in surveys)
    shared = (
        set() if is_sharded else {name for name in set(rests[0]) & set(rests[1]) if ".index." not in name}
    )
    for survey, rest, side in zip(surveys, rests, sides, strict=True):
        for file in filter(shared.__contains__, rest):
            leaves = other_values(survey, file) | survey.contents[file].tensors
            side.update({f"{file}:{name}": leaf for name, leaf in leaves.items()})
        left_out = [name for name in rest if name not in shared and not name.endswith(".metadata")]
        for name in [
            name for name in side if "(metadata)." in name and not all(name in one for one in sides)
        ]:
            del side[name]
            left_out.append(name)
        if survey.format in ("megatron", "deepspeed"):
            notes.append(f"{survey.target.path}: only the model's weights are compared")
        elif left_out and survey.format != "orbax":
            notes.append(f"{survey.target.path}: not compared: {some(left_out)}")


def aligned(sides: list[dict[str, Leaf]], paths: list[str], notes: list[str]) -> list[dict[str, Leaf]]:
    """One side may keep its weights under a key such as "model", beside the optimizer's state."""
    sides = [_unwrapped(side) for side in sides]
    views = [_by_prefix(side) for side in sides]
    # Which prefixes lead to the same names, counted without trying every pair of them.
    matches = Counter(
        (one, other) for name, ones in views[0].items() for one in ones for other in views[1].get(name, ())
    )
    whole = matches["", ""]
    best = max(matches, key=lambda pair: (matches[pair], -len(pair[0] + pair[1])), default=("", ""))
    if whole * 2 > matches[best] or best[0] == best[1]:
        return sides
    for at, prefix in enumerate(best):
        kept = {
            name.removeprefix(prefix): tensor for name, tensor in sides[at].items() if name.startswith(prefix)
        }
        if prefix:
            kinds = Counter(type(leaf) for name, leaf in sides[at].items() if not name.startswith(prefix))
            nouns = ((Tensor, "tensor"), (Value, "other value"))
            outside = " and ".join(counted(kinds[kind], noun) for kind, noun in nouns if kinds[kind])
            left_out = f", and {outside} outside it left out" if outside else ""
            notes.append(f"{paths[at]}: the tensors under {prefix[:-1]!r} are compared{left_out}")
        sides[at] = kept
    return sides


def _unwrapped(side: dict[str, Leaf]) -> dict[str, Leaf]:
    plain = {_WRAPPERS.sub("", name): tensor for name, tensor in side.items()}
    return plain if len(plain) == len(side) else side


def _by_prefix(side: dict[str, Leaf]) -> dict[str, list[str]]:
    """Each name with up to a few leading keys taken off -> those prefixes."""
    prefixes: dict[str, list[str]] = {}
    for name in side:
        parts = name.split(".")
        for depth in range(min(_PREFIX_DEPTH + 1, len(parts))):
            if depth and not _HOLDS_A_MODEL.fullmatch(parts[depth - 1]):
                break
            prefixes.setdefault(".".join(parts[depth:]), []).append(
                "".join(f"{part}." for part in parts[:depth])
            )
    return prefixes
