"""Takes secrets out of text and of nested values before they reach disk or wire."""

import functools
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

HIDDEN = "***"

MAX_DEPTH = 16
MAX_VALUES = 20_000
MAX_TEXT_CHARS = 8_192
CUT = "..."

# A shorter value would also match inside ordinary text.
_MIN_SECRET_CHARS = 6

_SECRET_ANYWHERE = re.compile(
    "password|passwd|passphrase|secret|credential|apikey|accesskey|privatekey|accountkey|authorization"
    "|(?:auth|access|api|bearer|session)token(?!s|iz)|conn(?:ection)?str(?:ing)?$|connectionstring|webhook"
    "|passcode|authheader|authconfig|(?:auth|app|ssh|priv|wandb)key$|(?:db|user|root|admin)p(?:ass|wd?)$"
)
_SECRET_LAST_WORDS = {
    "auth",
    "cookie",
    "cookies",
    "dsn",
    "headers",
    "jwt",
    "pat",
    "sig",
    "signature",
    "sas",
    "creds",
    "bearer",
    "oauth",
    "psk",
    "pw",
}
# `DB_PASS` and `DEPLOY_KEY` are secrets; `forward_pass` and `text_key` are not.
_SECRET_LAST_WORDS_IN_CAPITALS = {"key", "pass", "pwd"}
_SECRET_QUALIFIER = re.compile(
    "|app|auth|aws|client|db|deploy|encryption|license|master|service|signing|ssh|subscription|user|wandb"
    "|admin|azure|comet|ftp|hf|mysql|neptune|openai|proxy|redis|smtp"
    "|s3|r2|gcs|gcp|oss|obs|cos|minio|storage|blob|bucket|account|shared|sas|hmac|jwt|tls|ssl|gpg|pgp|rsa|api"
    "|access|private|consumer|anthropic|claude|gemini|google|cohere|mistral|groq|together|openrouter|deepseek"
    "|huggingface|hub|kaggle|ngc|mlflow|clearml|swanlab|datadog|dd|sentry|slack|github|gitlab|docker|registry"
    "|postgres|pg|mongo|database|sftp|mail|email|login|root|vault"
)
_VOCABULARY_TOKEN = re.compile(
    "audio|bos|class|cls|end|eod|eos|eot|first|image|last|mask|max|min|next|num|pad|per|sep|special|start"
    "|stop|unk|video"
)
# A token for a host or an account has that after it: `TF_TOKEN_app_terraform_io`, `HF_TOKEN_ALICE`.
_TOKEN_FOR = re.compile(
    r"(?:^|[_.-])(?:tf|hf|hub|gh|github|gitlab|npm|pypi|slack|vault|ci|bot|deploy|registry|refresh)_token_"
    r"(?!(?:path|file|ids?|count|len|length|limit|type)$)",
    re.IGNORECASE,
)
_SUFFIX = re.compile(
    r"\d+|dev|prod|production|read|staging|test|value|write|ro|rw|old|new|backup|primary|secondary|base|hex|pem|[bv]"
)
# No list has every service. Under a name with one of these words, the value decides.
_HINTS = {"key", "keys", "token", "tokens", "ak", "sk", "auth", "pass", "license", "hook", "cred", "code"}
_PLAIN_LAST_WORDS = {"path", "file", "dir", "revision", "commit", "version", "hash", "sha", "digest"}
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_READABLE = re.compile(r"\d{0,4}(?:[a-z]{1,20}|[A-Z]{1,10}|[a-z]*(?:[A-Z][a-z]{2,})+)\d{0,4}[A-Za-z]?|\d+")
_MIN_RANDOM_CHARS = 16
_SPECIAL_TOKEN = re.compile(r"<[^<>]{1,40}>|\[[A-Z_]{1,20}\]")
_MAX_TOKEN_COUNT = 1 << 16
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")

# Every pattern starts at a boundary or has a bounded length, which keeps the work linear.
_URL_USER = re.compile(r"(?<=://)(?:[^\s/]{1,1024}|[^\s/:@]{1,128}:(?!\d+/)[^\s@]{1,256})@")
_TOKEN_SHAPES = re.compile(
    r"(?<![\w-])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-[\w-]{20,}|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|ya29\.[\w.-]{20,}"
    r"|pypi-[\w-]{50,}|nvapi-[\w-]{20,}|wandb_v1_\w{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(?<![\w-])(?:gsk_|r8_|xai-|tvly-|pplx-|npm_|dckr_pat_|[sr]k_live_)[A-Za-z0-9]{24,}"
    r"|(?<=/api/webhooks/)[\w/-]+|(?<=/bot/v2/hook/)[\w-]+|(?<=api\.telegram\.org/bot)[\w:-]+"
    r"|(?<=wandb login )\w[\w-]{15,}|(?<=sshpass -p )\S+|(?<=aws_secret_access_key )[\w/+]{16,}"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}|(?<=hooks\.slack\.com/)[\w/]+"
    r"|-----BEGIN [A-Z ]{0,32}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,32}PRIVATE KEY-----|\Z)"
)
_NAME_BEFORE_VALUE = re.compile(
    r"(?<![\w.-])(?:(?P<key>[\w.-]{1,128})\\?[\"']?\]?[ \t]{0,16}(?:=(?!=)|:(?!//))[ \t]{0,16}"
    r"|(?P<flag>--[\w.-]{1,128})(?:[\"'],)?[ \t]{1,16}(?!['\"]?--))"
)
_SCHEME = r"(?i:(?:bearer|basic|token|apikey) +)?"
_VALUE = re.compile(rf"\"(?:[^\"\\\n]|\\.)*\"?|'[^'\n]*'?|{_SCHEME}\S+")
_USER_FLAG = re.compile(r"(\bcurl [^\n]{0,256}?(?:-u|--user) [^\s:]{1,128}:|\blogin [^\n]{0,256}?-p )\S+")
_QUERY_VALUE = re.compile(r"[^\s&\"']+")


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether a variable, flag or key of this name holds a secret."""
    name = name[-128:]
    words = [word.lower() for word in _WORD.findall(name)]
    if _SECRET_ANYWHERE.search("".join(words)) or _TOKEN_FOR.search(name):
        return True
    while words and _SUFFIX.fullmatch(words[-1]):
        words.pop()
    if not words or name == "PWD":
        return False
    before, last = ["", "", *words][-2:]
    if before.isdecimal():
        before = "".join(words[-3:-1])
    if last in _SECRET_LAST_WORDS_IN_CAPITALS:
        return name.isupper() or bool(_SECRET_QUALIFIER.fullmatch(before))
    if last.endswith("token"):
        return not _VOCABULARY_TOKEN.fullmatch(last.removesuffix("token") or before)
    return last in _SECRET_LAST_WORDS


@functools.lru_cache(maxsize=4096)
def _hints_at_a_secret(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name[-128:])]
    return not _HINTS.isdisjoint(words) and words[-1] not in _PLAIN_LAST_WORDS


def _is_secret(name: str, value: Any) -> bool:
    if is_secret_name(name):
        is_count = type(value) is int and abs(value) < _MAX_TOKEN_COUNT
        is_special = isinstance(value, str) and _SPECIAL_TOKEN.fullmatch(value)
        return not (name.lower().endswith("token") and (is_count or is_special))
    if not _hints_at_a_secret(name):
        return False
    values = value[:64] if isinstance(value, list | tuple) else [value]
    return any(isinstance(one, str) and _looks_random(one[:256]) for one in values)


def _looks_random(text: str) -> bool:
    unreadable = (part for part in re.findall("[A-Za-z0-9]+", text) if not _READABLE.fullmatch(part))
    return " " not in text and (sum(map(len, unreadable)) >= _MIN_RANDOM_CHARS or bool(_UUID.search(text)))


def scrub_text(text: str) -> str:
    """`text` without URL credentials, named secrets, known token shapes and this process's own secrets."""
    return _scrub_text(text, _own_secrets())


def scrub(value: Any) -> Any:
    """A copy of `value` without secrets, made of dict, list, str, int, float, bool and None.

    What lies beyond the limits of depth and size becomes "...".
    """
    return _Copier().copy(value, 0)


def _own_secrets() -> list[str]:
    secrets = set()
    for name in os.environ:
        if not (is_secret_name(name) or _hints_at_a_secret(name)):
            continue
        if not _is_secret(name, value := os.environ.get(name, "").strip()):
            continue
        secrets.add(value)
        if name.upper().endswith("HEADERS"):
            secrets.update(header.partition("=")[2].strip() for header in value.split(","))
    # Longest first, since one may hold another.
    return sorted((secret for secret in secrets if len(secret) >= _MIN_SECRET_CHARS), key=len, reverse=True)


def _scrub_text(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    text = _TOKEN_SHAPES.sub(HIDDEN, _URL_USER.sub(f"{HIDDEN}@", text))
    kept, position = [], 0
    for name in _NAME_BEFORE_VALUE.finditer(text):
        key = name["key"] or name["flag"]
        if name.start() < position or not (is_secret_name(key) or _hints_at_a_secret(key)):
            continue
        in_query = text[name.start() - 1 : name.start()] in ("?", "&")
        # A bounded look first, since a value that stays is not skipped.
        start = (_QUERY_VALUE if in_query else _VALUE).match(text, name.end(), name.end() + 128)
        if not start or not _is_secret(key, start[0].strip("\"'")):
            continue
        if value := start.re.match(text, name.end()):
            quote = value[0][0] if value[0][0] in "\"'" else ""
            kept += [text[position : name.end()], quote, HIDDEN, quote]
            position = value.end()
    return _USER_FLAG.sub(rf"\1{HIDDEN}", "".join([*kept, text[position:]]))


class _Copier:
    def __init__(self) -> None:
        self._secrets = _own_secrets()
        self._values_left = MAX_VALUES

    def copy(self, value: Any, depth: int, secret: bool = False) -> Any:
        self._values_left -= 1
        if value is None or isinstance(value, bool):
            return value
        if secret:
            return HIDDEN
        if isinstance(value, Mapping):
            return self._mapping(value, depth + 1) if depth < MAX_DEPTH else CUT
        if isinstance(value, set | frozenset):
            value = sorted(value, key=str)
        if isinstance(value, list | tuple):
            return self._sequence(value, depth + 1) if depth < MAX_DEPTH else CUT
        if isinstance(value, numbers.Integral):
            return int(value) if int(value).bit_length() < 64 else self._text(hex(value))
        if isinstance(value, numbers.Real):
            return float(value)
        return self._text(value)

    def _mapping(self, mapping: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        # Kubernetes and its like write a variable as {"name": ..., "value": ...}.
        label = next((key for key in ("name", "key") if key in mapping), None)
        copied: dict[str, Any] = {}
        for key, item in mapping.items():
            if self._values_left <= 0:
                return {**copied, CUT: CUT}
            name = _spell(key)
            secret = _is_secret(_spell(mapping[label]) if label and name == "value" else name, item)
            copied[self._text(name)] = self.copy(item, depth, secret)
        return copied

    def _sequence(self, items: Iterable[Any], depth: int) -> list[Any]:
        copied: list[Any] = []
        flag = ""
        for item in items:
            if self._values_left <= 0:
                return [*copied, CUT]
            is_flag = isinstance(item, str) and item.startswith("--")
            copied.append(self.copy(item, depth, not is_flag and _is_secret(flag, item)))
            flag = item if isinstance(item, str) and item.startswith("-") and "=" not in item else ""
        return copied

    def _text(self, value: Any) -> str:
        # Cut after scrubbing, or half a secret would no longer be recognised.
        text = _scrub_text(_spell(value), self._secrets)
        text = text if len(text) <= MAX_TEXT_CHARS else text[:MAX_TEXT_CHARS] + CUT
        # Undecodable bytes in variables and paths arrive as lone surrogates, which cannot be packed.
        return text.encode(errors="backslashreplace").decode()


def _spell(value: Any) -> str:
    if isinstance(value, str):
        return str.__str__(value)
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    kind: Any = type(value)
    # Printing a tensor waits for its device, and the default text is an address that differs in each run.
    if hasattr(kind, "device") or (kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__):
        return str(value) if kind.__module__ == "numpy" else kind.__qualname__
    try:
        return str(value)
    except Exception:
        return kind.__qualname__
