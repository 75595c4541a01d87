"""What the names of files, folders and tensors tell."""

import re

TEMPORARY = re.compile(
    r"(\.(tmp|temp|part|partial|incomplete)$|^\.tmp|^\.?te?mp[-_.](?!\d\.\d)|[-_]te?mp$|\.orbax-checkpoint-tmp)"
)
# What file managers, archivers and editors leave behind.
CLUTTER = re.compile(
    r"(^|/)(\._[^/]*|\.DS_Store|Thumbs\.db|desktop\.ini|\.#[^/]*|#[^/]*#|\.nfs[0-9a-f]+|\.[^/]*\.sw[a-p])$"
    r"|(~|:Zone\.Identifier)$|(^|/)(__MACOSX|\.ipynb_checkpoints|\.AppleDouble|\.idea|\.vscode)(/|$)"
)
# A job or an editor writes to these at any time, so they are no part of a checkpoint.
LOGS = re.compile(
    rf"\.(log|out|err|wandb|lock|swp)$|tfevents|(^|/)(rankwatch-runs|wandb|logs?)/|{CLUTTER.pattern}"
)
# Written for people. Nothing loads them.
NOTES = re.compile(
    r"\.(md|rst|html|pdf|png|jpe?g|svg|gif|ipynb)$"
    r"|(^|/)((readme|licen[cs]e|notice|notes?|changelog|todo)(\.txt)?|\.git\w+)$",
    re.IGNORECASE,
)
STATE_FILE = re.compile(
    r"(?<![a-z])(opt|optim|optimi[sz]er|sched|scheduler|scaler|rng|random_states?|sampler)s?(?![a-z])"
)
# Files that go with weights and are none.
COMPANION = re.compile(
    r"(\.(json|ya?ml|md|jinja|py|model)|^(merges|vocab)\.txt|^\.git\w+|^latest|^(training_args|scheduler|scaler"
    r"|optim\w*|rng_state\w*|random_states\w*|common)\.(pt|pth|bin|pkl))$"
)
TRAINING_STATE_FILE = re.compile(
    r"(^|/)(optim|scheduler|scaler|rng_state|random_states|train|distrib_optim)|_optim_states\.pt$"
)

_OPTIMIZER_STATE = re.compile(r"(^|[._])(optim(izer)?s?|opt_state|exp_avg|momentum)([._]|$)|^state\.")
# Such as 200, 500k, 1.5M or 12,000.
COUNT = r"(?:\d{1,9}(?:\.\d{1,6})?[kKMmBT](?![A-Za-z])|\d{1,3}(?:,\d{3}){1,5}|\d{1,18})"
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_NAMED_STEP = re.compile(rf"(?i:step|iter(?:ation)?|ckpt|checkpoint)s?[-_=]?({COUNT})(?!\d)")
_STEP_AFTER = re.compile(rf"(?<![\d.])({COUNT})[-_]?(?i:steps|iters)(?![-_=]?\d)")
_OWNER = re.compile(
    r"__(\d+)_|zero_pp_rank_(\d+)_mp_rank_00|(mp_rank(?:_\d+)+)|(?:rank|rng_state|process)[-_]?(\d+)"
)


def is_optimizer_state(file: str, tensor: str) -> bool:
    return bool(TRAINING_STATE_FILE.search(file) or _OPTIMIZER_STATE.search(tensor))


def named_step(name: str) -> int | None:
    """The step of "iter_0000200", "checkpoint-200", "epoch=1-step=200.ckpt" or "200"."""
    if name == "release":
        return 0
    steps = (
        _NAMED_STEP.findall(name)
        or _STEP_AFTER.findall(name)
        or ([name] if name.isdecimal() and len(name) < 19 else [])
    )
    return count_of(steps[-1]) if steps else None


def count_of(text: str) -> int:
    multiple = _MULTIPLES.get(text[-1].lower())
    return round(float(text[:-1]) * multiple) if multiple else int(text.replace(",", ""))


def owner_of(file: str) -> str | None:
    """The rank that wrote a shard. Megatron and DeepSpeed name only its place among the model's shards."""
    found = _OWNER.search(file)
    return found and found[found.lastindex or 0]
