"""What is known about settings: their other names, their defaults, what they affect, and which are noise."""

import functools
import re
from typing import Any

# What a setting is about. A difference in an earlier one is the likelier cause.
SEED, HYPERPARAMETER, DATA, MODEL, PRECISION = "seed", "hyperparameter", "data", "model", "precision"
PARALLELISM, NUMERICS, OTHER, CODE = "parallelism", "numerics", "other", "code"
LIBRARY, HARDWARE, SPEED, PACKAGE, SYSTEM = "library", "hardware", "speed", "package", "system"
TOPICS = (
    *(SEED, HYPERPARAMETER, DATA, MODEL, PRECISION, PARALLELISM, NUMERICS, OTHER, CODE),
    *(LIBRARY, HARDWARE, SPEED, PACKAGE, SYSTEM),
)

# Topic -> its well-known settings, each followed by its other names.
_KNOWN = {
    SEED: ["seed random_seed manual_seed seed_everything", "data_seed"],
    HYPERPARAMETER: [
        "learning_rate lr base_lr",
        "min_learning_rate min_lr lr_min",
        "batch_size bs batchsize bsz train_batch_size",
        "micro_batch_size mbs per_device_train_batch_size train_micro_batch_size_per_gpu",
        "global_batch_size gbs",
        "weight_decay wd",
        "epochs num_epochs n_epochs max_epochs num_train_epochs",
        "max_steps train_iters max_iters train_steps",
        "dropout drop_rate dropout_rate dropout_prob dropout_p",
        "gradient_accumulation_steps grad_accum grad_accum_steps accumulate_grad_batches",
        "max_grad_norm clip_grad grad_clip gradient_clipping gradient_clip_val clip_grad_norm",
        "warmup_steps warmup_iters lr_warmup_iters num_warmup_steps",
        "lr_scheduler lr_scheduler_type lr_decay_style",
        "eps epsilon adam_eps adam_epsilon",
        "beta1 adam_beta1",
        "beta2 adam_beta2",
        *("optimizer optim", "momentum", "betas", "label_smoothing"),
    ],
    DATA: ["sequence_length seq_len seq_length max_seq_len max_seq_length", "shuffle", "num_workers workers"],
    MODEL: [
        "num_layers n_layer n_layers num_hidden_layers",
        "hidden_size d_model n_embd",
        "num_heads n_head n_heads num_attention_heads",
        "vocab_size",
    ],
    PRECISION: ["deterministic_algorithms deterministic", "float32_matmul_precision", "fp16", "bf16"],
    PARALLELISM: [
        "tensor_parallel_size tensor_model_parallel_size tp tp_size model_parallel",
        "pipeline_parallel_size pipeline_model_parallel_size pp pp_size pipeline_stage",
        "context_parallel_size context_parallel cp_size",
        "data_parallel_size data_parallel dp dp_size",
    ],
}
_NAME_OF = {
    alias: names.split()[0] for known in _KNOWN.values() for names in known for alias in names.split()
}
TOPIC_OF = {names.split()[0]: topic for topic, known in _KNOWN.items() for names in known}
# Above a well-known setting these say nothing: `train.optimizer.lr` is `lr`. `encoder.dropout` stays apart.
_PLAIN_GROUP = re.compile(
    r"(?:(?:train|training|trainer|optim|optimizer|optimization|model|data|runner|parallel|init|hyper|lr)_?)?"
    r"(?:args|arguments|cfg|config|params|parameters|hparams|schedule|settings|wrapper)?"
    # Calls whose keywords are the training's own settings.
    r"|adam(?:_w)?|sgd|(?:sft|dpo|grpo|ppo)config|seq2_?seq_training_arguments|data_loader"
)

# An NPU's variable -> the GPU's that does the same.
TWINS = {
    "HCCL_ALGO": "NCCL_ALGO",
    "HCCL_BUFFSIZE": "NCCL_BUFFSIZE",
    "HCCL_SOCKET_IFNAME": "NCCL_SOCKET_IFNAME",
    "ASCEND_LAUNCH_BLOCKING": "CUDA_LAUNCH_BLOCKING",
    "ASCEND_RT_VISIBLE_DEVICES": "CUDA_VISIBLE_DEVICES",
    "ASCEND_VISIBLE_DEVICES": "NVIDIA_VISIBLE_DEVICES",
    "PYTORCH_NPU_ALLOC_CONF": "PYTORCH_CUDA_ALLOC_CONF",
}
# What holds where a setting is not given.
DEFAULTS: dict[str, Any] = {
    "CUDA_LAUNCH_BLOCKING": 0,
    "CUDA_DEVICE_MAX_CONNECTIONS": 8,
    "CUDA_DEVICE_ORDER": "fastest_first",
    "HCCL_DETERMINISTIC": 0,
    "JAX_ENABLE_X64": 0,
    "NCCL_BUFFSIZE": 4194304,
    "NCCL_CROSS_NIC": 2,
    "NCCL_IB_DISABLE": 0,
    "NCCL_P2P_DISABLE": 0,
    "NCCL_SHM_DISABLE": 0,
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": 1,
    "PYTHONHASHSEED": "random",
    "PYTHONOPTIMIZE": 0,
    "TASK_QUEUE_ENABLE": 1,
    "TF_DETERMINISTIC_OPS": 0,
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": 0,
    "TORCH_COMPILE_DISABLE": 0,
    "TORCH_NCCL_BLOCKING_WAIT": 0,
    "TORCHDYNAMO_DISABLE": 0,
    "bf16": 0,
    "context_parallel_size": 1,
    "cuda.matmul.allow_tf32": 0,
    "cudnn.allow_tf32": 1,
    "cudnn.benchmark": 0,
    "cudnn.deterministic": 0,
    "data_parallel_size": 1,
    "deterministic_algorithms": 0,
    "float32_matmul_precision": "highest",
    "fp16": 0,
    "gradient_accumulation_steps": 1,
    "label_smoothing": 0,
    "nnodes": 1,
    "pipeline_parallel_size": 1,
    "tensor_parallel_size": 1,
    "warmup_steps": 0,
}


def _words(pattern: str) -> re.Pattern[str]:
    """Matches whole words of a name, in any case."""
    return re.compile(rf"(?<![a-z0-9])(?:{pattern})(?![a-z])", re.IGNORECASE)


_NOISE = _words(
    r"(?:pid|port|port_range|addr|address|endpoint|host|hosts|hostfile|hostname|nodelist|ip|timestamp|date|uuid"
    r"|(?:start|end|launch|created|creation)_(?:time|at)|(?:local|node|global|machine|group|process)_rank"
    r"|(?:run|job|node|exp|experiment|session|trial)_?(?:id|name)|(?:rdzv|comm|task|proc|device|local|host)_?id"
    r"|(?:out|output|log|logs|logging|save|work|tmp|temp|cache|result|results|run|dump|default_root)"
    r"_?(?:dir|directory|path|file|folder))$|(?-i:HOME|ROOT|CACHE|CONFIG_FILE)$|^(?:o|out|output|save|log|time|now)$"
    r"|^slurm\.(?:j|o|e|output|error|time|mail\w*)$|wandb|tensorboard|mlflow|hydra|rankwatch"
    r"|^NCCL_DEBUG\w*|^TORCH_(?:LOGS|CPP_LOG_LEVEL)|^TF_CPP\w*|^(?:PL|MS|JAX)_(?:NODE|PROCESS|SCHED)\w*"
    # Importing scikit-learn sets these, and often only rank 0 does.
    r"|^KMP_(?:DUPLICATE_LIB_OK|INIT_AT_FORK)$"
)
_INPUT = _words("data|datasets?|resume|pretrained|init_from|name_or_path")
_BY_NAME = [
    (SEED, _words("seeds?|pythonhashseed|prng")),
    (
        PRECISION,
        _words("dtype|precision|autocast|amp|[bf]p?(?:8|16|32)|tf32|x64|(?:non)?deterministic|loss_scale"),
    ),
    (HYPERPARAMETER, _words("lr|learning_rate|dropout|decay|warmup|clip|batch_size|optimizer|scheduler")),
    (DATA, _words("data|datasets?|shuffle|sampler|order|split|tokenizer|augment|augmentation")),
    (PARALLELISM, _words("parallel|nproc|nnodes|nodes|zero|fsdp|sharding|world_size|gpus|micro_batches")),
    (MODEL, _words("model|arch|layers?|hidden|heads|init|load|resume|pretrained|checkpoint|parameters")),
]
_CHANGES_NUMBERS = _words(
    "algo|proto|nvls|collnet|num_threads|workspace|cbwr|isa|capability|xla_flags|matmul|attn|fused|disable_addmm"
    "|compile|torchdynamo|torchinductor|preload|inf_nan|pythonoptimize"
)
_LIBRARIES = re.compile(
    r"torch.*|jax.*|tensorflow.*|keras|mindspore|mindformers|mindspeed|numpy|triton|nvidia-.*-cu\d+|flash-attn"
    r"|transformer-engine.*|apex|xformers|deepspeed|megatron.*|transformers|tokenizers|datasets|accelerate"
    r"|(?:pytorch-)?lightning|flax|optax|peft|bitsandbytes|timm|pillow"
)
# Values that each rank or node has for itself.
_PER_RANK = _words(
    "visible|seeds?|pythonhashseed|ifname|hca|gid|net_devices|provider_path|num_threads|threads|affinity|places"
    "|rank|index|id|role|config|path|file|dir|directory|device|capability"
)


@functools.lru_cache(maxsize=65536)
def setting_name(written: str) -> str:
    """One name for all ways of writing a setting: `--Weight-Decay`, `optimizer.wd`, `weightDecay`."""
    spelled = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", written).lower()
    *groups, last = spelled.split(".")
    if last not in _NAME_OF:
        return spelled
    return ".".join([*(group for group in groups if not _PLAIN_GROUP.fullmatch(group)), _NAME_OF[last]])


def is_noise(name: str) -> bool:
    """It differs between runs that compute the same: a port, a time, where output goes."""
    # A sweep keeps its rate in `wandb.config` or `hydra.sweeper`.
    is_known = name.rpartition(".")[2] in TOPIC_OF or name.startswith("hydra.sweeper.")
    return bool(_NOISE.search(name)) and not is_known


def names_an_input(name: str) -> bool:
    """A timestamp in its value tells which data or checkpoint is read."""
    return bool(_INPUT.search(name))


def is_per_rank(name: str) -> bool:
    return bool(_PER_RANK.search(name))


def setting_topic(name: str, otherwise: str = OTHER) -> str:
    by_name = (topic for topic, pattern in _BY_NAME if pattern.search(name))
    return TOPIC_OF.get(name.rpartition(".")[2]) or next(by_name, otherwise)


def variable_topic(name: str) -> str:
    topic = setting_topic(name)
    return topic if topic in (SEED, PRECISION) else NUMERICS if _CHANGES_NUMBERS.search(name) else SPEED


def package_topic(name: str) -> str:
    return LIBRARY if _LIBRARIES.fullmatch(name) else PACKAGE
