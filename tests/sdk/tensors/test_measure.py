"""Every kind of tensor gets right figures or a skip with its reason."""

import gc
import math
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rankwatch import tensor_stats
from rankwatch.tensors import combine, device_routes, measure, read_later, torch_routes, triton_trial
from rig.tensor_cases import ALL_DTYPES, arrays, as_tensor, assert_all_right, assert_right


def grid():
    return torch.arange(-5.0, 19.0).reshape(4, 6)


def quietly(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return make()


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_, **__):
        raise AssertionError("the subclass saw an operation")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


READABLE = {
    "scalar": lambda: torch.tensor(-2.5),
    "empty": lambda: torch.empty(0, 3),
    "all NaN": lambda: torch.full((40,), math.nan),
    "parameter": lambda: torch.nn.Parameter(grid()),
    "part of a graph": lambda: grid().requires_grad_() * 2,
    "transposed": lambda: grid().T,
    "sliced": lambda: grid()[1:, ::2],
    "offset": lambda: grid().view(-1)[5:],
    "expanded": lambda: grid()[1].expand(3, 6),
    "channels last": lambda: grid().view(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
    "conjugated": lambda: torch.complex(grid(), grid()).conj(),
    "negated view": lambda: torch.complex(grid(), grid()).conj().imag,
    "inference": lambda: torch.inference_mode()(grid)(),
    "sparse": lambda: grid().relu().to_sparse(),
    "sparse rows": lambda: grid().relu().to_sparse(1),
    "sparse with repeats": lambda: torch.sparse_coo_tensor([[3, 1, 3]], [1.0, 2.0, 4.0], (9,)),
    "sparse and empty": lambda: torch.zeros(3, 4).to_sparse(),
    "compressed": lambda: grid().relu().to_sparse_csr(),
}


@pytest.fixture(params=["C kernel", "device route"])
def either_route(request, monkeypatch):
    """The second is the way that an accelerator's tensors go."""
    if request.param == "device route":
        monkeypatch.setattr(torch_routes, "NATIVE_FORMATS", {})
        monkeypatch.setattr(torch_routes, "native_item", lambda tensor: None)


@pytest.mark.parametrize("kind", READABLE)
def test_each_kind_of_tensor_is_right(kind, either_route):
    """Alone and in company, which take different ways on a device."""
    tensor = quietly(READABLE[kind])
    expected = tensor.to_dense().numpy(force=True)
    assert_right(measure([tensor]).stats()[0], expected)
    assert_all_right(measure([tensor, grid()]).stats(), [expected, grid().numpy()])


def test_tensors_and_arrays_of_every_dtype_mix_in_one_call(either_route):
    found = [arrays(dtype)[3] for dtype in ALL_DTYPES]
    assert_all_right(measure([*found, *map(as_tensor, found)]).stats(), found * 2)


def freed():
    tensor = grid()
    tensor.untyped_storage().resize_(0)
    return tensor


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(3)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.ones(3, device="meta"), "meta tensor"),
        (freed, "memory is freed"),
        (fake, "subclass FakeTensor"),
        (torch.nn.UninitializedParameter, "lazy parameter"),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "nested"),
        (lambda: torch.empty(4, dtype=torch.bits8), "unsupported dtype"),
        (lambda: grid().to_mkldnn(), "unsupported layout"),
        (lambda: ["a", "b"], "unsupported dtype"),
        (lambda: [[1], [2, 3]], "numpy cannot read"),
        (lambda: None, "unsupported dtype"),
    ],
)
def test_what_cannot_be_read_is_skipped_with_its_reason(make, reason):
    unreadable = quietly(make)
    measurement = measure([grid(), unreadable, grid().T])
    assert list(measurement.skipped) == [1]
    assert reason in measurement.skipped[1]
    assert_all_right(measurement.stats()[::2], [grid().numpy(), grid().T.numpy()])
    with pytest.raises(ValueError, match=reason):
        tensor_stats(unreadable)


def test_a_tensor_inside_vmap_is_skipped():
    skipped = []
    torch.vmap(lambda row: skipped.extend(measure([row]).skipped) or row)(grid())
    assert skipped == [0]


def test_a_sparse_tensor_is_never_made_dense():
    huge = quietly(lambda: torch.sparse_coo_tensor([[2**20], [7]], [3.0], (2**21, 2**21)))
    stats = tensor_stats(huge)
    word = int(np.float32(3).view(np.uint32))
    assert (stats.count, stats.zeros, stats.min, stats.max, stats.norm) == (2**42, 2**42 - 1, 0, 3, 3)
    assert stats.fingerprint[:2] == (word, (2**41 + 7) * word % 2**64)


def test_tied_tensors_get_a_row_each():
    tied = grid()
    assert_all_right(measure([tied, tied]).stats(), [tied.numpy()] * 2)


def test_figures_are_those_at_the_call_and_no_tensor_is_kept(either_route):
    tensors = [grid(), torch.complex(grid(), grid())]
    expected = [tensor.numpy().copy() for tensor in tensors]
    references = [weakref.ref(tensor) for tensor in tensors]
    measurement = measure(tensors)
    while tensors:
        tensors.pop().zero_()
    gc.collect(0)
    assert [reference() for reference in references] == [None, None]
    assert_all_right(measurement.stats(), expected)


def test_neither_modes_nor_subclasses_nor_autograd_see_a_measurement(either_route):
    tensors = [torch.nn.Parameter(grid()), grid().T, grid().as_subclass(Tagged), grid().to_sparse()]
    with Operations() as operations, torch.device("meta"):
        measurement = measure(tensors)
    assert operations.seen == set()
    assert measurement.stats()["max"].tolist() == [18] * 4
    assert tensors[0]._version == 0


def test_the_device_route_uses_no_operation_that_waits_for_a_device():
    tensors = [grid(), grid().T.bfloat16(), grid().long(), grid().cfloat(), grid().to_sparse()]
    with Operations() as operations:
        device_routes.start_batch(tensors)
        triton_trial._sample("cpu", torch.float16)
    assert {"sum", "fill_"} <= operations.seen
    assert not operations.seen & {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal"}


def test_a_device_without_memory_to_spare_gives_a_skip(monkeypatch):
    def fail(_):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(device_routes, "TorchBatch", fail)
    measurement = measure([grid(), grid().cfloat()])
    assert measurement.skipped == {1: "the device had no memory to spare"}
    assert measurement.stats()["max"][0] == 18


@pytest.mark.parametrize("values", [[3.0, -4.0], [3.0, -4.0, math.nan], [3.0, math.inf, -4.0]])
def test_the_first_norm_is_that_of_the_first_row(either_route, values):
    assert measure([torch.tensor(values), grid()]).first_norm() == (pytest.approx(5), len(values) == 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "uint8"])
def test_the_rows_of_chunks_combine_into_that_of_the_whole(dtype):
    whole = arrays(dtype)[-1]
    assert_right(combine(measure(np.split(whole, [0, 5, 5, 77])).stats(), dtype), whole)


def test_tensor_stats_gives_plain_python_numbers():
    stats = tensor_stats([3.0, -4.0, 0.0, math.nan, math.inf])
    assert (stats.count, stats.min, stats.max, stats.norm) == (5, -4, 3, 5)
    assert (stats.nans, stats.infs, stats.zeros) == (1, 1, 1)
    assert {type(value) for value in (stats.count, stats.mean, *stats.fingerprint)} == {int, float}


def test_read_later_takes_the_value_as_it_is_now():
    loss = torch.tensor([1.5], dtype=torch.bfloat16)
    values = [read_later(each) for each in (loss, torch.nn.Parameter(loss), np.float32(1.5), 1.5)]
    loss.zero_()
    assert [value.value() for value in values] == [1.5] * 4
    with pytest.raises(ValueError, match="one element"):
        read_later(grid())


def test_an_install_without_the_c_kernel_measures_and_says_so():
    script = """
import sys
sys.modules["rankwatch.tensors._native"] = None
from rankwatch.tensors import describe_kernels, tensor_stats
print(tensor_stats([3.0, 4.0]).fingerprint, *describe_kernels(), "torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.startswith(str(tensor_stats([3.0, 4.0]).fingerprint))
    assert "install a C compiler" in output
    assert output.endswith("False\n")
