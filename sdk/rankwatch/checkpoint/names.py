"""What the names of files, folders and tensors tell."""

import re

TEMPORARY = re.compile(
    r"(\.(tmp|temp|part|partial|incomplete)$|^\.tmp|^\.?te?mp[-_.]|[-_]te?mp$|\.orbax-checkpoint-tmp)"
)
# A job writes to these for as long as it runs, so they are no part of a checkpoint.
LOGS = re.compile(r"\.(log|out|err|wandb|lock|swp)$|tfevents|(^|/)(rankwatch-runs|wandb|logs?)/")
# Files that go with weights and are none.
COMPANION = re.compile(
    r"(\.(json|ya?ml|md|jinja|py|model)|^(merges|vocab)\.txt|^\.git\w+|^latest|^(training_args|scheduler|scaler"
    r"|optim\w*|rng_state\w*|random_states\w*|common)\.(pt|pth|bin|pkl))$"
)
TRAINING_STATE_FILE = re.compile(
    r"(^|/)(optim|scheduler|scaler|rng_state|random_states|train|distrib_optim)|_optim_states\.pt$"
)

_OPTIMIZER_STATE = re.compile(r"(^|[._])(optim(izer)?s?|opt_state|exp_avg|momentum)([._]|$)|^state\.")
_NAMED_STEP = re.compile(r"(?:step|iter(?:ation)?|ckpt|checkpoint)s?[-_=]?(\d{1,18})(?!\d)", re.IGNORECASE)
_EPOCH = re.compile(r"epoch[-_=]?(\d{1,18})(?!\d)", re.IGNORECASE)
# Not a part of a decimal such as a loss, nor of a word such as "fp16".
_NUMBER = re.compile(r"(?<![\dA-Za-z])(?<!\d\.)(\d{1,18})(?![\dA-Za-z]|\.\d)")
_OWNER = re.compile(
    r"__(\d+)_|zero_pp_rank_(\d+)_mp_rank_00|(mp_rank(?:_\d+)+)|(?:rank|rng_state|process)[-_]?(\d+)"
)


def is_optimizer_state(file: str, tensor: str) -> bool:
    return bool(TRAINING_STATE_FILE.search(file) or _OPTIMIZER_STATE.search(tensor))


def named_step(name: str) -> int | None:
    """The step of "iter_0000200", "checkpoint-200", "epoch=1-step=200.ckpt" or "200"."""
    if name == "release":
        return 0
    steps = _NAMED_STEP.findall(name) or ([name] if name.isdecimal() and len(name) < 19 else [])
    return int(steps[-1]) if steps else None


def any_number(name: str) -> int | None:
    """What else puts saves in order: an epoch, or the last whole number in the name."""
    numbers = _EPOCH.findall(name) or _NUMBER.findall(name)
    return int(numbers[-1]) if numbers else None


def owner_of(file: str) -> str | None:
    """The rank that wrote a shard. Megatron and DeepSpeed name only its place among the model's shards."""
    found = _OWNER.search(file)
    return found and found[found.lastindex or 0]
