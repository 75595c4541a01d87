"""Reads the variables and flags in a shell launch script, without running it.

`shlex` knows neither arrays, comments inside a command, `$(...)` nor which quotes expand variables.
Branches are not evaluated: all lines count, and the last mention of a name wins.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rankwatch.environment.arguments import POSITIONAL, parse_arguments
from rankwatch.environment.variables import matters
from rankwatch.safety.scrub import HIDDEN, is_secret_name
from rankwatch_agent.detect.config.vocabulary import is_noise

SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".pbs", ".env", "")

# Variables that are built from each other can double with every line.
_MAX_EXPANDED_CHARS = 4 << 20
_MAX_UNREAD_CHARS = 8192

_SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`"
_BRACED = r"\$\{(?:[^{}]|\{[^{}]*\})*\}"
_PIECE = re.compile(
    rf"""'(?P<single>[^']*)'|"(?P<double>(?:{_SUBSTITUTION}|\\.|(?!\$\()[^"\\`])*)"|\\(?P<escaped>.)"""
    rf"""|(?P<kept>{_SUBSTITUTION})|(?P<bare>{_BRACED}|\$(?![({{])\w*|[^\s'"\\`$;&|()<>]+)""",
    re.DOTALL,
)
_BETWEEN = re.compile(
    r"(?P<blank>[^\S\n]+|\\[^\S\n]*\n|#[^\n]*)|<<-?\s*['\"]?(?P<heredoc>[A-Za-z_]\w*)['\"]?"
    r"|(?P<redirect>\d?(?:&?>>?|<+)&?[^\S\n]*)|(?P<operator>[\n;&|()])"
)
_VARIABLE = re.compile(r"\\([\"\\$`])|\$(\w+)|\$\{(\w+)(?:\[[@*]\])?(?::?([-=])((?:[^{}]|\{[^{}]*\})*))?\}")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_DIRECTIVE = re.compile(r"^#SBATCH[ \t]+(.*?)(?:[ \t]#.*)?$", re.MULTILINE)
_PREFIX = re.compile("export|env|declare|local|readonly|then|else|do|{|exec|eval|time|nohup")
_LAUNCHER = re.compile(
    r"(?:.*/)?(?:python[\d.]*|torchrun|deepspeed|accelerate|srun|mpirun|mpiexec|msrun|horovodrun|bash|sh|uv|nsys"
    r"|numactl|taskset|timeout|rankwatch|lightning|tune|composer|llamafactory-cli)|.*\.(?:py|sh)|\$.*"
)
_NEXT_PROGRAM = re.compile(r"(?:.*/)?(?:python[\d.]*|torchrun)|launch|bash|sh")
_CHORES = {"pip", "venv", "login"}
# Any other command with a long flag or a `key=value` is taken for a launcher, but for these.
_TOOLS = re.compile(
    r"(?:.*/)?(?:apt|apt-get|aws|cat|cp|curl|find|for|git|grep|gsutil|if|elif|ln|mv|nvidia-smi|rm|rsync"
    r"|scontrol|sed|source|tar|test|ulimit|wget|while|\.|\[\[?)"
)
_SETTING = re.compile(r"--[A-Za-z]|\+{0,2}[A-Za-z_][\w./-]*=")
_NO_EFFECT = re.compile(r"echo|printf|set|mkdir|tee|date|hostname|pwd|ls|sleep|wait|true|fi|done|esac|}")
_NO_READER = re.compile(r"\||\s*tee\b[^\n|]{0,256}log", re.IGNORECASE)
_OTHER_DIRECTIVE = re.compile(r"^#(?:PBS|BSUB|\$) .*", re.MULTILINE)


class ShellScript:
    """`settings` holds the launch commands' flags, and the variables that do not merely feed them."""

    def __init__(self, text: str, chars_left: int = _MAX_EXPANDED_CHARS) -> None:
        self._text = re.sub(r"(?<=\S)\\\n", "", text)
        self._variables: dict[str, list[str]] = {}
        self._expanded: set[str] = set()
        self._chars_left = chars_left
        self._flags: dict[str, Any] = {}
        self._unread: list[str] = _OTHER_DIRECTIVE.findall(text)
        self._launches: list[dict[str, Any]] = []
        for directive in _DIRECTIVE.findall(text):
            self._flags |= {
                f"slurm.{name}": value for name, value in parse_arguments(directive.split()).items()
            }
        for command in self._commands():
            self._take(command)
        last = {name: number for number, flags in enumerate(self._launches, 1) for name in flags}
        for number, flags in enumerate(self._launches, 1):
            for name, value in flags.items():
                self._flags[name if last[name] == number else f"command{number}.{name}"] = value

    @property
    def unread(self) -> list[str]:
        """What may affect the job and is not in `settings`."""
        shown = {word for value in self.settings.values() for word in _words_in(value)}
        shown |= {word for name in self._flags for word in _words_in(name)}
        consumed = [
            f"{name}={' '.join(values)}"
            for name, values in self._variables.items()
            if not (shown.issuperset(_words_in(values)) or is_noise(name) or is_secret_name(name))
        ]
        # Merged, the flags no longer say which command each is for.
        owners = [" ".join(sorted(flags)) for flags in self._launches] if len(self._launches) > 1 else []
        return self._unread + consumed + owners

    @property
    def settings(self) -> dict[str, Any]:
        kept = (name for name in self._variables if name not in self._expanded or matters(name))
        return {name: " ".join(self._variables[name]) for name in kept} | self._flags

    def _take(self, words: list[str]) -> None:
        if words[:1] == ["unset"]:
            self._variables.update({name: [] for name in words[1:]})
        if words[:2] in (["set", "--"], ["printf", "-v"]):
            self._unread.append(" ".join(words))
            return
        if not words or _NO_EFFECT.fullmatch(words[0]):
            commands = re.findall(_SUBSTITUTION, " ".join(words))
            self._unread += [command for command in commands if _NEXT_PROGRAM.search(command)]
            return
        has_settings = not _TOOLS.fullmatch(words[0]) and any(map(_SETTING.match, words[1:]))
        is_launch = (has_settings or _LAUNCHER.fullmatch(words[0])) and _CHORES.isdisjoint(words[:4])
        # The rest of a condition, as in `[[ $A || $B -gt 1 ]]`, also begins with a variable.
        if not is_launch or words[-1] == "]]":
            self._unread.append(" ".join(words))
            return
        if not _LAUNCHER.fullmatch(words[0]) or words[0].endswith((".py", ".sh")) or words[0].startswith("$"):
            self._unread.append(words[0])
        launch: dict[str, Any] = {}
        # Each launcher's own flags end where the next program begins.
        parts: list[list[str]] = [[]]
        for at, word in enumerate(words[1:], 1):
            if _NEXT_PROGRAM.fullmatch(word):
                parts.append([])
            elif words[at - 1] == "-c" and words[at - 2] in ("bash", "sh"):
                parts[-1].clear()
                inner = ShellScript(word, self._chars_left)
                launch |= inner.settings
                self._unread += inner.unread
                self._chars_left = inner._chars_left
            else:
                parts[-1].append(word)
        for part in parts:
            scripts = [word for word in part if word.endswith((".py", ".sh"))][:1]
            at = part.index(scripts[0]) if scripts else len(part)
            flags = parse_arguments(part[:at]) | parse_arguments(part[at + 1 :])
            if POSITIONAL in flags and not scripts and part is not parts[-1]:
                self._unread.append(str(flags.pop(POSITIONAL)))
            self._unread += scripts + _repeated(part)
            self._unread += [f"{name} {launch[name]}" for name in flags if name in launch]
            launch |= flags
        if launch:
            self._launches.append(launch)

    def _commands(self) -> Iterator[list[str]]:
        """Each command's words, expanded. Assignments before the command's name are taken on the way."""
        text, at = self._text + "\n", 0
        words: list[str] = []
        array: list[str] | None = None
        heredoc, redirected, is_output = None, False, False
        while at < len(text):
            if not (gap := _BETWEEN.match(text, at)):
                assigns = array is None and not words and _ASSIGNMENT.match(text[at : at + 256])
                expanded, at = self._word(text, at, split=not assigns)
                if assigns:
                    array = self._assign(expanded[0], opens_array=text[at] == "(")
                elif array is not None:
                    array += expanded
                elif not redirected and (words or not all(map(_PREFIX.fullmatch, expanded))):
                    words += expanded
                elif redirected and not is_output:
                    self._unread += expanded
                redirected = False
                continue
            at = gap.end()
            heredoc, redirected = gap["heredoc"] or heredoc, bool(gap["redirect"])
            is_output = ">" in (gap["redirect"] or "")
            # What `echo` writes to a file or a pipe may be a config.
            is_piped = gap["operator"] == "|" and not _NO_READER.match(text, at)
            if (is_output or is_piped) and words[:1] in (["echo"], ["printf"]):
                self._unread.append(" ".join(words))
            if gap["operator"] == ")" or (gap["operator"] and array is None):
                yield words
                words, array = [], None
            if gap["operator"] == "\n" and heredoc:
                end = re.compile(rf"^\t*{heredoc}$", re.MULTILINE).search(text, at)
                self._unread += text[at : end.start() if end else None].splitlines()
                at, heredoc = end.end() if end else len(text), None
        if array is not None:
            raise ValueError("an array's ( is never closed")

    def _assign(self, word: str, opens_array: bool) -> list[str] | None:
        name, _, value = word.partition("=")
        if name in self._variables and not is_secret_name(name) and not is_noise(name):
            self._unread.append(f"{name}={' '.join(self._variables[name])[:_MAX_UNREAD_CHARS]}")
        earlier = self._variables.get(name[:-1], []) if name.endswith("+") else []
        self._variables[name.rstrip("+")] = values = earlier if opens_array else [" ".join(earlier) + value]
        return values if opens_array else None

    def _word(self, text: str, at: int, split: bool) -> tuple[list[str], int]:
        """The words that one written word expands to, and where it ends."""
        start, words, quoted = at, [""], False
        while piece := _PIECE.match(text, at):
            at = piece.end()
            quoted |= piece.lastgroup in ("single", "double")
            if whole_array := re.fullmatch(r"\$\{(\w+)\[@\]\}", piece["double"] or ""):
                first, *more = self._value(whole_array[1]) or [""]
                quoted = False
            elif piece["bare"] and split:
                first, *more = re.split(r"\s+", self._expand(piece["bare"]))
            else:
                written = piece[piece.lastgroup or 0]
                first, more = self._expand(written) if piece.lastgroup in ("double", "bare") else written, []
            words[-1] += first
            words += more
        if at == start or text[at] in "'\"`$":
            line = text.count("\n", 0, at) + 1
            raise ValueError(f"line {line}: a quote or bracket is never closed")
        return [word for word in words if word or quoted], at

    def _expand(self, text: str) -> str:
        def value(found: re.Match[str]) -> str:
            if found[1]:
                return found[1]
            name, default = found[2] or found[3], found[5]
            if name in self._variables and (default is None or any(self._variables[name])):
                return " ".join(self._value(name))
            if default is None:
                return f"${name}"
            return (
                HIDDEN if is_secret_name(name) else os.environ.get(name) or self._expand(default.strip("\"'"))
            )

        return _VARIABLE.sub(value, text.replace("\\\n", ""))

    def _value(self, name: str) -> list[str]:
        self._expanded.add(name)
        values = [HIDDEN] if is_secret_name(name) else self._variables.get(name, [])
        self._chars_left -= sum(len(value) + 1 for value in values)
        if self._chars_left < 0:
            raise ValueError("its variables expand to more than the limit of 4 MiB")
        return values


def _words_in(value: Any) -> list[str]:
    return re.findall(r"\w[\w.-]*", " ".join(value) if isinstance(value, list) else str(value))


def _repeated(words: list[str]) -> list[str]:
    """Each mention of a flag that comes more than once. Parsers may collect them all."""
    counts = Counter(word.partition("=")[0] for word in words if word.startswith("--"))
    pairs = zip(words, [*words[1:], ""], strict=False)
    return [f"{word} {after}" for word, after in pairs if counts[word.partition("=")[0]] > 1]
