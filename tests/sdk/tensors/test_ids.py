"""The ids that stand for tensors' names on the wire."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.schema.tensors import TensorInfo
from rankwatch.tensors import watched

INFOS = st.builds(TensorInfo, st.sampled_from("abcd"), st.just("float32"), st.tuples(st.integers(0, 3)))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(INFOS)))
def test_each_tensor_is_announced_once_and_keeps_its_id(listings):
    ids, announced = watched.TensorIds(), []
    for infos in listings:
        given_ids, records = ids.assign(infos)
        for record in records:
            assert record.first == len(announced)
            announced += record.tensors
        assert [announced[at] for at in given_ids] == infos
    assert announced == list(dict.fromkeys(info for infos in listings for info in infos))


def test_past_the_limit_new_tensors_get_no_id_and_known_ones_keep_theirs(monkeypatch):
    monkeypatch.setattr(watched, "MAX_TENSOR_IDS", 3)
    ids, infos = watched.TensorIds(), [TensorInfo(name, "float32", ()) for name in "abcde"]
    assert ids.assign(infos[:4])[0].tolist() == [0, 1, 2, -1]
    again, records = ids.assign(infos[::-1])
    assert (again.tolist(), records) == ([-1, -1, 2, 1, 0], [])
