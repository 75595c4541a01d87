"""Says how two results of one computation differ, and whether another order of additions could do that."""

from typing import Any, NamedTuple

from rankwatch.schema.integrity import Outcome
from rankwatch.tensors.fingerprint import locate

# A kernel that adds in another order now and then moves an element by a unit or two in the last place.
_ROUNDING_BITS = 2
# In a larger tensor, such a kernel does not leave all elements but one exactly as they were.
_FEWEST_ELEMENTS = 256
# Nor does it move the norm by this share.
_GROSS = 0.02
# Narrower results hide most of a reordering when they are rounded, so one element can be all that shows.
_WIDE = ("float32", "float64", "int32")


class Discrepancy(NamedTuple):
    words: str
    evidence: dict[str, Any]
    # One high bit, or a result that is finite only once: nothing but a fault does that.
    is_fault: bool = False
    is_beyond_rounding: bool = False
    is_one_element: bool = False


def discrepancy(first: Outcome, second: Outcome, dtype: str, has_index: bool = True) -> Discrepancy:
    evidence: dict[str, Any] = {"norms": [first.norm, second.norm]}
    if first.count != second.count:
        return Discrepancy("in size", evidence)
    one_is_finite = bool(first.non_finite) != bool(second.non_finite)
    is_large = first.count >= _FEWEST_ELEMENTS
    change = locate(first.fingerprint, second.fingerprint, dtype, first.count)
    if change is None:
        if one_is_finite:
            return Discrepancy("and is finite in only one of them", evidence, True, True)
        is_gross = abs(first.norm - second.norm) > _GROSS * max(first.norm, second.norm)
        return Discrepancy("in several elements", evidence, False, is_large and is_gross)
    where = "one element"
    if has_index:
        evidence["element"], where = change.element, f"element {change.element}"
    # The first word of a fingerprint is the sum of the elements' bits, as integers.
    units = (first.fingerprint[0] - second.fingerprint[0]) % (1 << 64)
    is_far = min(units, (1 << 64) - units) >= 1 << _ROUNDING_BITS
    is_beyond_rounding = one_is_finite or (is_large and (is_far or dtype in _WIDE))
    if len(change.bits) > 1:
        return Discrepancy(f"in {where}", evidence, one_is_finite, is_beyond_rounding, True)
    evidence["bit"] = change.bits[0]
    is_fault = one_is_finite or (is_large and is_far)
    return Discrepancy(f"in bit {change.bits[0]} of {where}", evidence, is_fault, is_beyond_rounding, True)
