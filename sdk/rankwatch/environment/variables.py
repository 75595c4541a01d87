"""The environment variables that can change a run's results or speed. No other is recorded."""

import re
from collections.abc import Mapping
from typing import Any

from rankwatch.environment.values import section
from rankwatch.safety.scrub import is_secret_name

_MATTERS = re.compile(
    "(?:NCCL|RCCL|GLOO|UCX|FI|NVSHMEM|CUDA|CUBLAS|CUBLASLT|CUDNN|NVIDIA|NVTE|HIP|HSA|ROCM|ROCR|ROCBLAS|MIOPEN"
    "|TORCH|PYTORCH|TORCHINDUCTOR|TORCHDYNAMO|TRITON|ATEN|FLASH_ATTENTION|XLA|JAX|PJRT|LIBTPU|TF|KERAS"
    "|HCCL|LCCL|ASCEND|ACL|ACLNN|ATB|NPU|MS|OMP|MKL|KMP|DNNL|ONEDNN|OPENBLAS|ACCELERATE|FSDP|DS|PL)_.+"
    "|PYTHONHASHSEED|PYTHONOPTIMIZE|LD_PRELOAD|TOKENIZERS_PARALLELISM"
    # Ascend's switches that have no prefix.
    "|CLOSE_MATMUL_K_SHIFT|COMBINED_ENABLE|INF_NAN_MODE_ENABLE|TASK_QUEUE_ENABLE|MULTI_STREAM_MEMORY_REUSE"
)


def matters(name: str) -> bool:
    return bool(_MATTERS.fullmatch(name)) and not is_secret_name(name)


def variables(environ: Mapping[str, Any]) -> dict[str, Any]:
    return section({name: environ[name] for name in sorted(environ) if matters(name)})
