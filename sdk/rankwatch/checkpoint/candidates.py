"""Finds the saves in a folder by what they are, from listings and headers alone."""

import functools
import itertools
import os
import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from rankwatch.checkpoint.examination import Examination, Options
from rankwatch.checkpoint.formats import starts_as_pickle, starts_as_tensors
from rankwatch.checkpoint.formats.contents import OPAQUE
from rankwatch.checkpoint.names import CLUTTER, LOGS, STATE_FILE, named_step
from rankwatch.checkpoint.positions import Marks, Position, later
from rankwatch.checkpoint.report import CheckpointError, Damage
from rankwatch.checkpoint.roles import has_layers, has_optimizer
from rankwatch.checkpoint.storage import Entry, Folder, Target
from rankwatch.checkpoint.survey import Survey

_WEIGHTS_ENDING = re.compile(r"\.(pt|pth|ckpt|safetensors|keras|nemo)$", re.IGNORECASE)
# Data sets have these too, so the rest of the name must speak of a save.
_SHARED_ENDING = re.compile(r"(\.(bin|tar|h5|npz|msgpack|pkl|pickle|eqx)|^[^.]*\d)$", re.IGNORECASE)
_SAVE_WORD = re.compile(r"model|weights|params|ckpt|checkpoint|step|iter|epoch|last|best|final|^\d+\.", re.I)
_NO_SAVE = re.compile(
    r"\.(bak|orig|json|jsonl|ya?ml|txt|csv|md|py|png|jpg)$|-\d{5}-of-\d{5}|^training_args\."
)
_LAYOUT_FILE = re.compile(r"\.distcp$|^(\.metadata|_METADATA|_CHECKPOINT_METADATA|manifest\.ocdbt)$")
_GLOBAL_STEP_KEYS = ("global_step", "global_steps")
_STEP_KEYS = (*_GLOBAL_STEP_KEYS, "step", "iteration", "iter_num")
# Headers are read of this many of the newest by time, and by name in each series.
_LOOKED_INTO = 6
# A folder whose name says nothing must show a save among its first files.
_FIRST_FILES = 64
_MAX_UNNAMED_FILES = 10_000


@dataclass(eq=False)
class Candidate:
    target: Target
    position: Position
    size_bytes: int

    @property
    def name(self) -> str:
        return self.position.name

    @functools.cached_property
    def survey(self) -> Survey:
        examination = Examination(self.target, Options(quick=True))
        try:
            examination.read_structure()
        except (FileNotFoundError, Damage):
            # It is being written or rotated away, which verifying it will say.
            examination.survey.contents.clear()
        return examination.survey

    @property
    def is_state_alone(self) -> bool:
        """An optimizer's, a scheduler's or a generator's file, which goes with weights in another."""
        if self.target.file is None or has_layers(self.survey):
            return False
        keys = (contents.keys for contents in self.survey.contents.values())
        return bool(STATE_FILE.search(self.name)) or any("param_groups" in each for each in keys)

    @property
    def has_optimizer(self) -> bool:
        return has_optimizer(self.survey)


def find_candidates(folder: Folder, children: dict[str, Entry]) -> tuple[list[Candidate], list[Candidate]]:
    """The saves, newest first, and all files that may be part of one."""
    named = {name: entry for name, entry in children.items() if _may_be_a_save(folder, children, name)}
    are_saves = folder.in_parallel(lambda name: _is_a_save(folder, name, named[name]), named)
    positions = {name: Position(name, entry.modified_ns) for name, entry in named.items()}
    # A save that was cut off at its start has only its name in common with the others.
    series = {positions[name].series for name in itertools.compress(named, are_saves)}
    found = [
        Candidate(
            Target(folder.below(name)) if entry.is_folder else Target(folder, name),
            positions[name],
            entry.size_bytes,
        )
        for name, entry in named.items()
        if positions[name].series in series
    ]
    by_series = defaultdict(list)
    for one in _newest_first(found):
        by_series[one.position.series].append(one)
    by_time = sorted(found, key=lambda one: -one.position.modified_ns)
    for one in {one for each in (by_time, *by_series.values()) for one in each[:_LOOKED_INTO]}:
        _look_into(one)
    heads = {key: each[:_LOOKED_INTO] for key, each in by_series.items()}
    has_models = any(has_layers(one.survey) for each in heads.values() for one in each)
    saves = [
        one
        for key, each in by_series.items()
        if not any(head.is_state_alone for head in heads[key])
        and not (has_models and all(map(_is_other_data, heads[key])))
        for one in each
    ]
    return _newest_first(saves), [one for one in found if one.target.file]


def _newest_first(found: list[Candidate]) -> list[Candidate]:
    """Among the files of one save, the first rank's leads, and an average of the weights does not."""
    in_order = sorted(found, key=lambda one: (bool(re.search("ema|best", one.name)), one.name))
    key = functools.cmp_to_key(later)
    return sorted(in_order, key=lambda one: key(one.position), reverse=True)


def _may_be_a_save(folder: Folder, children: dict[str, Entry], name: str) -> bool:
    entry, path = children[name], folder.join(name)
    is_alias = os.path.islink(path) and os.path.basename(os.path.realpath(path)) in children
    return not (
        name.startswith(".")
        or entry.broken_link
        or CLUTTER.search(name)
        or LOGS.search(name + "/" * entry.is_folder)
        or (_NO_SAVE.search(name) and not entry.is_folder)
        or (is_alias and Position(name, 0).moment is None)
    )


def _is_a_save(folder: Folder, name: str, entry: Entry) -> bool:
    try:
        if not entry.is_folder:
            return _is_a_saved_file(folder, name, entry)
        if named_step(name) is not None or "epoch" in name:
            return True
        files = itertools.islice(_files_from_the_top(folder.below(name)), _FIRST_FILES)
        return any(_LAYOUT_FILE.search(file[1]) or _is_a_saved_file(*file) for file in files)
    except (FileNotFoundError, PermissionError, Damage):
        return bool(_WEIGHTS_ENDING.search(name))


def _is_a_saved_file(folder: Folder, name: str, entry: Entry) -> bool:
    if _WEIGHTS_ENDING.search(name):
        return True
    if entry.broken_link or _NO_SAVE.search(name.replace("-of-", "")):
        return False
    head = folder.read(name, min(entry.size_bytes, 512))
    if starts_as_tensors(head):
        return True
    is_text = re.fullmatch(rb"[ -~\s]*", head)
    if STATE_FILE.search(name):
        return starts_as_pickle(head)
    return bool(_SHARED_ENDING.search(name) and _SAVE_WORD.search(name)) and not is_text


def _files_from_the_top(top: Folder) -> Iterator[tuple[Folder, str, Entry]]:
    folders = deque([top])
    for _ in range(_FIRST_FILES):
        if not folders:
            return
        folder = folders.popleft()
        children = folder.children()
        if len(children) > _MAX_UNNAMED_FILES:
            return
        for name, entry in children.items():
            if entry.is_folder:
                folders.append(folder.below(name))
            elif not CLUTTER.search(name):
                yield folder, name, entry


def _look_into(candidate: Candidate) -> None:
    try:
        survey = candidate.survey
    except CheckpointError:
        if candidate.position.named.step is not None:
            raise
        candidate.survey = Survey(candidate.target, {}, False, lambda _: True)
        return
    scalars = {
        key: value
        for file, contents in survey.contents.items()
        if not posixpath.dirname(file)
        for key, value in contents.scalars.items()
        if type(value) is int
    }
    key = next((key for key in _STEP_KEYS if key in scalars), None)
    step = scalars[key] if key and survey.step is None else survey.step
    is_global = survey.step is not None or key in _GLOBAL_STEP_KEYS
    candidate.position.inside = Marks(scalars.get("epoch"), step, is_global)
    # A folder's own time changes when anything is added to it, even a seal.
    times = [survey.entries[name].modified_ns for name, one in survey.contents.items() if one.extents]
    candidate.position.modified_ns = max(times, default=candidate.position.modified_ns)


def _is_other_data(candidate: Candidate) -> bool:
    """Sound tensors that are no model, such as predictions, or an unnamed folder of other files."""
    survey = candidate.survey
    if survey.faults or has_layers(survey) or _SAVE_WORD.match(candidate.name):
        return False
    if survey.format in ("", OPAQUE):
        return candidate.target.file is None and not _SAVE_WORD.search(candidate.name + ".")
    is_listed = not any(one.has_unlisted and not one.tensors for one in survey.contents.values())
    return survey.format in ("torch", "safetensors") and is_listed and not candidate.has_optimizer
