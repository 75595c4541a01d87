"""Gloo's collectives for the device's tensors.

The work is done at once. As under NCCL, the host goes on, and the stream waits for those of its peers.
"""

import ctypes
import warnings

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_map_only

# Each writes to its first argument, and returns that with a work.
_OPERATORS = ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_")
_library = torch.library.Library("c10d", "IMPL")


def install(device, stream_time):
    def on_host(value, writes):
        def alias(tensor):
            assert tensor.is_contiguous()
            device.touch(ctypes.c_size_t(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), writes)
            memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
            return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)

        return tree_map_only(torch.Tensor, alias, value)

    def await_peers(group):
        latest_s, options = torch.tensor([stream_time()], dtype=torch.float64), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX
        dist.ProcessGroup.unbox(group).allreduce([latest_s], options).wait()
        device.occupy(ctypes.c_double(max(latest_s.item() - stream_time(), 0)))

    def kernel_of(operator):
        def kernel(written, *others):
            await_peers(next(each for each in others if isinstance(each, torch.ScriptObject)))
            _, work = operator(on_host(written, True), *on_host(others, False))
            if work is not None:
                dist.Work.unbox(work).wait()
            done = torch.futures.Future()
            done.set_result(written)
            return written, _create_work_from_future(done).boxed()

        return torch._disable_dynamo(kernel)

    # Only a build with CUDA has the timer that this reads.
    dist.Logger.set_runtime_stats_and_log = lambda _: None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _OPERATORS:
            _library.impl(name, kernel_of(getattr(torch.ops.c10d, name).default), "CUDA")
