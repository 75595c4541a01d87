"""The vote among copies, and how ranks are written."""

import numpy as np
import pytest

from rankwatch.schema.tensors import TensorInfo
from rankwatch.tensors.fingerprint import Change
from rankwatch_agent.detect.vote import vote
from rankwatch_agent.detect.wording import format_ranks


def fingerprint(words):
    sums = [sum(index**power * word for index, word in enumerate(words)) for power in range(3)]
    return np.array([*sums, np.bitwise_xor.reduce(words)], "<u8").tobytes()


def test_the_minority_is_suspected_and_its_bit_is_located():
    usual, odd = fingerprint([5, 6, 7, 8]), fingerprint([5, 6, 7 | 1 << 9, 8])
    found = vote([("w", odd, [1]), ("w", usual, [0]), ("w", usual, [2, 3]), ("b", usual, range(4))])
    assert list(found) == ["w"]
    assert (found["w"].suspects, found["w"].has_majority) == ({1}, True)
    shard = TensorInfo(name="w", dtype="float32", shape=(4,), offset=100)
    assert found["w"].locate(shard) == Change(102, (9,))


def test_without_a_majority_every_voter_is_suspected():
    [found] = vote([("w", b"a", [0, 1]), ("w", b"b", [2]), ("w", b"c", [3])]).values()
    assert (found.suspects, found.has_majority) == ({0, 1, 2, 3}, False)
    assert found.locate(TensorInfo(name="w", dtype="float32", shape=(4,))) is None


@pytest.mark.parametrize(
    ("ranks", "listed", "as_ranges"),
    [
        ([None], "an unknown rank", "an unknown rank"),
        ([None, 1], "rank 1", "rank 1"),
        ([0, 1, 2, 7], "ranks 0, 1, 2, 7", "ranks 0-2, 7"),
        (range(10), "ranks 0, 1, 2, 3, 4, 5, 6, 7 and 2 more", "ranks 0-9"),
    ],
)
def test_ranks_are_listed_or_written_as_ranges(ranks, listed, as_ranges):
    assert (format_ranks(ranks), format_ranks(ranks, as_ranges=True)) == (listed, as_ranges)
