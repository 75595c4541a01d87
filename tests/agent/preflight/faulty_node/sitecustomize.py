"""On PYTHONPATH, it gives the torch of this process the fault that FAULT names, as bad hardware would."""

import os
import time

import wrapt

FAULT = os.environ.get("FAULT")


@wrapt.when_imported("torch")
def install(torch):
    matmul, copy, all_reduce = torch.matmul, torch.Tensor.copy_, torch.distributed.all_reduce

    def faulty_matmul(left, right, **options):
        product = matmul(left, right, **options)
        if FAULT == "slow" and left.dtype is torch.float32:
            time.sleep(0.1)
        if FAULT == "wrong" and left.dtype is torch.bfloat16:
            product.view(torch.int16)[3, 5] ^= 1
        if FAULT == "wrong" and left.dtype is torch.float16 and "out" in options:
            product.view(torch.int16)[0, 0] ^= 1
        if FAULT == "hang" and left.dtype is torch.float32:
            time.sleep(1000)
        return product

    def faulty_copy(target, source):
        copy(target, source)
        target.view(torch.uint8)[77] |= 4
        return target

    def faulty_all_reduce(values):
        all_reduce(values)
        values[-1] += 1

    torch.matmul = faulty_matmul
    if FAULT == "driver":
        torch.cuda.device_count = lambda: 8
    if FAULT == "wrong":
        torch.Tensor.copy_, torch.distributed.all_reduce = faulty_copy, faulty_all_reduce
