"""Holds a save against the earlier ones beside it, which show what a whole one has."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from rankwatch.checkpoint.candidates import Candidate
from rankwatch.checkpoint.names import LOGS, NOTES, STATE_FILE, TEMPORARY
from rankwatch.checkpoint.report import some

# These have an index of their own, which says how many shards there are.
_INDEXED = re.compile(r"\.distcp$|\.metadata$|-\d{5}-of-\d{5}|mp_rank_|ocdbt|(^|/)d/")
_SETTINGS = re.compile(r"(state|config|meta|args)[^/]*$")
# Written last, to say that the rest is there.
_MARKER = re.compile(
    r"(^|/)[._]*(done|completed?|success|commit(ted)?|finished|ready)(\.\w+)?$", re.IGNORECASE
)
_GROWTH = 1.1
_EARLIER_SAVES = 6


@dataclass(frozen=True)
class _Part:
    name: str
    size_bytes: int
    # Not a picture or a result, which a job may write for some saves only.
    is_needed: bool


@dataclass(frozen=True)
class Shortfall:
    message: str
    # Or else the layout has changed, or what is missing is not needed to resume.
    prevents_resume: bool


def _set_of(file: Candidate) -> object:
    """Without a number, `model_last.pt` goes with `optimizer_last.pt`, and `model.pt` with `optimizer.pt`."""
    return file.position.moment or "".join(re.findall("last|latest|final|best", file.name.lower()))


class Siblings:
    def __init__(self, saves: list[Candidate], files: list[Candidate]) -> None:
        self._saves = saves
        self._state_files = {file for file in files if STATE_FILE.search(file.name)} | (
            set(files) - set(saves)
        )
        self._counts = Counter(file.position.part for file in files)
        self._sets: dict[object, list[Candidate]] = defaultdict(list)
        for file in files:
            self._sets[_set_of(file)].append(file)

    def companions(self, save: Candidate) -> list[Candidate]:
        """The other files of a save that is a set: other ranks', other models', and training state."""
        files = self._sets.get(_set_of(save), []) if save.target.file else []
        peers = self._peers(save)
        return [
            file
            for file in files
            if file is not save
            and (
                (file.position.series == save.position.series and file.position.part != save.position.part)
                or (file in peers and self._counts[file.position.part] > 1)
                or (file in self._state_files and file.is_state_alone)
            )
        ]

    def _peers(self, save: Candidate) -> list[Candidate]:
        """Other models of the same step, such as a discriminator. A file with an optimizer stands alone."""
        if save.target.file is None or save.position.moment is None or save.has_optimizer:
            return []
        files = self._sets[_set_of(save)]
        return [file for file in files if file in self._saves and "best" not in file.name]

    def shortfall(self, save: Candidate) -> Shortfall | None:
        after = self._saves[self._saves.index(save) + 1 :]
        moment = save.position.moment
        earlier = [one for one in after if moment is None or one.position.moment != moment]
        alike = [one for one in earlier if one.position.part == save.position.part][:_EARLIER_SAVES]
        own = self._parts(save)
        if not self._has_optimizer(save):
            for other in (*alike, *earlier[:_EARLIER_SAVES]):
                if self._has_optimizer(other) and not other.survey.faults and save.survey.format != "files":
                    lacking = [part.name for key, part in self._parts(other).items() if key not in own]
                    files = f" ({some(lacking)})" if lacking and other in alike else ""
                    return Shortfall(f"it has no optimizer state, which {other.name} has{files}", True)
        # What two saves in a row lack was left out on purpose.
        nearest = [one for one in alike if not one.survey.faults][:2]
        if not nearest:
            return None
        # The step may be in a file's name too, or a rank's number may happen to equal it.
        own, *usual = max(
            ([self._parts(one, by_step) for one in (save, *nearest)] for by_step in (False, True)),
            key=lambda each: len(each[0].keys() & each[1].keys()),
        )
        lacking_parts = [
            part for key, part in usual[0].items() if key not in own and all(key in each for each in usual)
        ]
        if not lacking_parts:
            return None
        message = f"it lacks {some([part.name for part in lacking_parts])}, which {nearest[0].name} has"
        if any(
            part.is_needed
            and not key.endswith(".json")
            and (key not in usual[0] or part.size_bytes > _GROWTH * usual[0][key].size_bytes + 1024)
            for key, part in own.items()
        ):
            return Shortfall(
                f"{message}; its other files differ too, so the layout seems to have changed", False
            )
        return Shortfall(message, any(part.is_needed for part in lacking_parts))

    def _has_optimizer(self, save: Candidate) -> bool:
        return any(one.has_optimizer for one in (save, *self.companions(save)))

    def _parts(self, save: Candidate, by_step: bool = False) -> dict[str, _Part]:
        """By a key that is the same in each save."""
        if save.target.file:
            needed = (save, *self.companions(save))
            return {
                file.position.part: _Part(file.name, file.size_bytes, file in needed)
                for file in (*self._peers(save), *needed)
            }
        survey, parts = save.survey, {}
        own_numbers = {str(number) for number in save.position.numbers if by_step}
        for name, contents in survey.contents.items():
            if LOGS.search(name) or NOTES.search(name) or TEMPORARY.search(name.rpartition("/")[2]):
                continue
            key = re.sub(r"0*(\d+)", lambda found: "#" if found[1] in own_numbers else found[0], name)
            is_needed = contents.format != "files" or contents.has_unlisted
            is_needed = is_needed or any(kind.search(name) for kind in (STATE_FILE, _SETTINGS, _MARKER))
            size_bytes = survey.entries[name].size_bytes
            if _INDEXED.search(name):
                parts[name.partition("/")[0] if "/" in name and "mp_rank" not in name else ""] = _Part(
                    name, 0, True
                )
            else:
                parts[key] = _Part(name, size_bytes, is_needed)
        return parts
