"""What a tensor is, and so whether a NaN or an infinity in it is damage.

Its place comes first: an optimizer's moment, a part of a model, or a loose value beside them. A state dict
does not say which of its entries are buffers, so inside a model the optimizer's state decides, and where that
is not there, the pattern of values.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rankwatch.checkpoint.survey import Survey
from rankwatch.checkpoint.tensors import Shape, Tensor, is_floating

Role = Literal["weight", "moment", "buffer", "loose"]

# What the frameworks' own layers call their parameters and statistics.
_LAYER_KEY = re.compile(
    r"(^|\.)(weight(_\w+)?|\w+_proj_(weight|bias)|kernel|embedding|bias(_\w+)?|running_(mean|var))$"
)
_OPTIMIZER = re.compile(r"(^|[._/])(optim(izer)?s?|opt_state)([._]|$)", re.IGNORECASE)
_MOMENT = re.compile(r"(^|\.)(state\.(\d+|.*(weight|bias))\.[^.]+|exp_avg\w*|momentum_buffer)$")
# Only for a number or a vector inside a model, where neither its place nor its values tell.
_FIGURE_WORD = re.compile(
    r"(^|_)(loss(es)?|best|scores?|metrics?|history|acc(uracy)?|m?iou|amax|m(in|ax)_vals?"
    r"|hist|curve|norms|grad_norm|per_class|f1|dice|recall|precision)(_|$)",
    re.IGNORECASE,
)
_COPY = re.compile(r"(^|[._])(\d+|ema|avg|average|shadow|swa|master|weights?|params?)([._]|$)", re.IGNORECASE)
_SCALE_WORD = re.compile(r"(^|_)(scale|temp(erature)?)$")
# A mask or a set of limits has few different values, or many infinite ones. Learned values have neither.
_FEW_VALUES = 8


@dataclass
class Pattern:
    nans: int = 0
    positive_infs: int = 0
    negative_infs: int = 0
    # Of the finite values. They are counted up to one more than `_FEW_VALUES`.
    distinct: int = 0
    has_negative: bool = False
    # No finite value follows a NaN, as in a record that is filled as training goes.
    is_unfilled: bool = True
    # As the edges of bins are.
    is_sorted: bool = True

    @property
    def infs(self) -> int:
        return self.positive_infs + self.negative_infs

    @classmethod
    def of(cls, blocks: Iterable[np.ndarray]) -> "Pattern":
        found, seen, last = cls(), set[float](), -np.inf
        for block in blocks:
            with np.errstate(invalid="ignore"):
                values = np.abs(block) if block.dtype.kind == "c" else block.astype(np.float64)
            is_nan, is_finite = np.isnan(values), np.isfinite(values)
            if found.nans or is_nan.any():
                found.is_unfilled &= not is_finite[0 if found.nans else is_nan.argmax() :].any()
            found.is_sorted &= bool(last <= values[0] and (values[:-1] <= values[1:]).all())
            last = values[-1]
            found.nans += int(is_nan.sum())
            found.positive_infs += int((values == np.inf).sum())
            found.negative_infs += int((values == -np.inf).sum())
            finite = values[is_finite]
            found.has_negative |= bool((finite < 0).any())
            if len(seen) <= _FEW_VALUES:
                seen.update(np.unique(finite)[: _FEW_VALUES + 1].tolist())
        found.distinct = len(seen)
        return found


class Roles:
    """Of the tensors of one checkpoint. A file is given by its name, or an assembled tensor's folder."""

    def __init__(self, survey: Survey, arrays: Iterable[tuple[str, str, Tensor]] = ()) -> None:
        self._survey = survey
        floating = [*_floating(survey), *arrays]
        self._every = every = [one for one in floating if not _is_moment(*one)]
        # Of each parameter that has moments.
        stateful = {
            (file, name.rpartition(".")[0], tensor.shape)
            for file, name, tensor in floating
            if _MOMENT.search(name) and not name.endswith(".step")
        }
        self._trained = Counter(shape for _, _, shape in stateful)
        self._censuses: dict[tuple[str, str], tuple[Counter[Shape], Counter[Shape]] | None] = {}
        named = [one for one in every if one[2].is_parameter or _is_a_layers(*one[1:])]
        # An average of the weights may be a plain list, with nothing but their shapes.
        shapes = {tensor.shape for _, _, tensor in named if _is_matrix(tensor)}
        alike = [one for one in every if one[2].shape in shapes]
        together = Counter((file, tensor.holder) for file, _, tensor in alike if tensor.holder)
        self._weights = {(file, name) for file, name, _ in named} | {
            (file, name)
            for file, name, tensor in alike
            if together[file, tensor.holder] > 1 or _COPY.search(name)
        }
        anchors = [one for one in every if one[:2] in self._weights]
        if not named:
            anchors = [one for one in every if _is_matrix(one[2])]
            largest = max(anchors, key=lambda one: one[2].count, default=None)
            self._weights = {largest[:2]} if largest else set()
        self._named = {one[:2] for one in named}
        self._widths = {size for _, _, tensor in anchors for size in tensor.shape if size > 1}
        self._models: dict[tuple[str, str], set[str]] = {}
        for file, name, tensor in anchors:
            self._models.setdefault((_series(file), tensor.holder), set()).add(name)
            parent = tensor.holder.rpartition(".")[0]
            if parent and "." not in _key(name, tensor):
                # A tree with a level for each layer, as JAX keeps it.
                self._models.setdefault((_series(file), parent), set()).add(name)

    def role(self, file: str, name: str, tensor: Tensor, pattern: Pattern) -> Role:
        file, name, tensor = self._whole(file, name, tensor)
        if _is_moment(file, name, tensor):
            return "moment"
        if tensor.is_parameter:
            return "weight"
        if (file, name) in self._named:
            is_mask = name.endswith("bias") and _is_matrix(tensor) and _is_limit(tensor, pattern)
            return "buffer" if is_mask else "weight"
        if not self._is_in_a_model(file, name, tensor):
            return "loose"
        is_trained = self._is_trained(file, tensor)
        # A matrix of NaN may be a codebook, which no optimizer updates.
        if is_trained or (is_trained is False and not (pattern.nans and _is_matrix(tensor))):
            return "weight" if is_trained else "buffer"
        if pattern.nans:
            return "buffer" if self._is_record(name, tensor, pattern) else "weight"
        is_apart = bool(self._named) and self._widths.isdisjoint(tensor.shape)
        return "buffer" if _is_limit(tensor, pattern) or is_apart else "weight"

    def _is_trained(self, file: str, tensor: Tensor) -> bool | None:
        """By how many parameters of its shape have moments and are no layer's. None if unclear."""
        model = _series(file), tensor.holder
        if model not in self._censuses:
            layers, others = Counter[Shape](), Counter[Shape]()
            for place, name, one in self._every:
                if one.holder == tensor.holder and _series(place) == model[0] and ".running_" not in name:
                    (layers if (place, name) in self._named else others)[one.shape] += 1
            spare = self._trained - layers
            # Or else the optimizer is of a part of this model, or of another too.
            is_its_own = layers and layers <= self._trained and spare <= others
            self._censuses[model] = (spare, others) if is_its_own else None
        if (census := self._censuses[model]) is None:
            return None
        trained, count = (each[tensor.shape] for each in census)
        return None if 0 < trained < count else bool(trained)

    @property
    def knows_the_model(self) -> bool:
        """Or else the weights are a guess, and may be in a file that we cannot read."""
        return bool(self._named)

    def _whole(self, file: str, name: str, tensor: Tensor) -> tuple[str, str, Tensor]:
        """A shard's piece stands for the tensor that it is of."""
        folder, label = file.rpartition("/")[0], tensor.pieces[0].extent.label if tensor.pieces else name
        whole = self._survey.assembled.get(folder, {}).get(label) if tensor.pieces else None
        return (folder, label, whole) if whole else (file, name, tensor)

    def _is_in_a_model(self, file: str, name: str, tensor: Tensor) -> bool:
        if not self._models:
            # With no other weights, these are the weights.
            return bool(tensor.shape)
        holders = [tensor.holder]
        while parent := holders[-1].rpartition(".")[0]:
            holders.append(parent)
        return (file, name) in self._weights or any(
            other != name for holder in holders for other in self._models.get((_series(file), holder), ())
        )

    def _is_record(self, name: str, tensor: Tensor, pattern: Pattern) -> bool:
        """Whether NaN stands for "not measured" in an entry of a model."""
        last = name.rpartition(".")[2]
        if _is_named_as_a_figure(name, tensor):
            return True
        if not self._models:
            return False
        if tensor.count == 1:
            return name == last and not _SCALE_WORD.search(last)
        fits_a_layer = bool(self._widths.intersection(tensor.shape))
        is_partly_filled = pattern.is_unfilled and pattern.distinct > 0
        if _is_matrix(tensor):
            return is_partly_filled and not fits_a_layer
        if not fits_a_layer or (is_partly_filled and pattern.nans > 1):
            return True
        finite = tensor.count - pattern.nans - pattern.infs
        are_rates = (
            len(tensor.shape) == 1 and not pattern.has_negative and (finite == 1 or pattern.distinct > 1)
        )
        return are_rates and "." not in _key(name, tensor)


def has_layers(survey: Survey) -> bool:
    return any(
        _LAYER_KEY.search(name) and not _is_moment("", name, tensor) for _, name, tensor in _floating(survey)
    )


def has_optimizer(survey: Survey) -> bool:
    """Also one without moments, such as plain SGD."""
    keys = (key for contents in survey.contents.values() for key in contents.keys)
    return any(
        _OPTIMIZER.search(key) or key in ("opt", "param_groups") for key in (*keys, *survey.entries)
    ) or any(_is_moment(*one) for one in _floating(survey))


def _is_limit(tensor: Tensor, pattern: Pattern) -> bool:
    """A mask, or bounds that are open."""
    if pattern.nans:
        return False
    if pattern.is_sorted and pattern.distinct > 1:
        return True
    if _is_matrix(tensor) and pattern.infs == 1:
        return tensor.count <= _FEW_VALUES and pattern.distinct <= 2
    return pattern.distinct <= _FEW_VALUES or pattern.infs * _FEW_VALUES >= tensor.count


def _floating(survey: Survey) -> Iterator[tuple[str, str, Tensor]]:
    by_file = {file: one.tensors for file, one in survey.contents.items() if not file.endswith(".distcp")}
    for file, tensors in (by_file | survey.assembled).items():
        yield from ((file, name, tensor) for name, tensor in tensors.items() if is_floating(tensor.dtype))


def _is_moment(file: str, name: str, tensor: Tensor) -> bool:
    """A lone number beside the moments is a setting, or a scheduler's best score."""
    if _MOMENT.search(name):
        return True
    is_optimizers = _OPTIMIZER.search(name) or (_OPTIMIZER.search(file) and "model" not in file)
    return bool(is_optimizers) and bool(tensor.shape) and not _is_named_as_a_figure(name, tensor)


def _is_a_layers(name: str, tensor: Tensor) -> bool:
    """Not `weight_history`, or the `bias` of a regression's metrics."""
    is_lone_number = not tensor.shape and "." not in _key(name, tensor)
    return bool(_LAYER_KEY.search(name)) and not (is_lone_number or _is_named_as_a_figure(name, tensor))


def _is_named_as_a_figure(name: str, tensor: Tensor) -> bool:
    return len(tensor.shape) <= 1 and bool(_FIGURE_WORD.search(name.rpartition(".")[2]))


def _is_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1


def _key(name: str, tensor: Tensor) -> str:
    return name.removeprefix(tensor.holder).lstrip(".")


def _series(file: str) -> str:
    """The shards of one state dict differ only in their numbers."""
    return re.sub(r"\d+", "", file)
