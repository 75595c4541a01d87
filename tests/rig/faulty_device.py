"""A device that computes wrongly: kernels at the device's own dispatch key, below every hook and mode."""

import ctypes
import random
import warnings

import torch

PRODUCTS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_", "bmm", "bmm.out", "baddbmm", "baddbmm.out")


class FaultyDevice:
    """`strikes(name, result)` says whether this call is wrong: in `bit`, or in any, of a random element."""

    def __init__(self, strikes, names=PRODUCTS, bit=None, seed=0, key="CPU"):
        self.strikes, self.bit = strikes, bit
        # Of the matrix product that is being asked about.
        self.flops = 0
        self.chance = random.Random(seed)
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in names:
                self._library.impl(name, self._kernel(name, key), key, with_keyset=True)

    def _kernel(self, name, key):
        real = torch.library.get_kernel(f"aten::{name}", key)

        def kernel(keys, *args, **kwargs):
            returned = real.call_boxed(keys, *args, **kwargs)
            results = returned if isinstance(returned, tuple) else [returned]
            result = next(each for each in results if each is not None)
            if name in PRODUCTS:
                self.flops = 2 * result.numel() * args["add" in name].shape[-1]
            if result.numel() and self.strikes(name, result):
                self._flip(result)
            return returned

        torch._dynamo.eval_frame.skip_code(kernel.__code__)
        return kernel

    def _flip(self, result):
        axes = zip(result.shape, result.stride(), strict=True)
        element = sum(self.chance.randrange(size) * stride for size, stride in axes)
        bit = self.chance.randrange(8 * result.itemsize) if self.bit is None else self.bit
        address = result.data_ptr() + element * result.itemsize + bit // 8
        ctypes.c_uint8.from_address(address).value ^= 1 << bit % 8
