"""A private name that goes away fails here by name, and the SDK uses none that is not listed."""

import ast
import re

import pytest

from private_names import tables
from private_names.torch_names import NOT_IN_THE_OLDEST
from rig import REPO, run_job

SDK = REPO / "sdk" / "rankwatch"
OTHERS = ["jax", "mindspore", "tensorflow", "torch_frameworks"]
# Documented parts of Python, in spite of the underscore.
PUBLIC = {"_asdict", "_current_frames", "_exit", "_fields", "_getframe", "_replace"}
# The source looks for names that start so.
PREFIXES = {"_raw_saved_": "_raw_saved_mat1", "_Default": "_DefaultDistributionStrategy"}
RESOLVE = """
    import json, sys
    from private_names import missing

    print(json.dumps(missing(sys.argv[1])))
"""


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in PUBLIC


def foreign_names(source, strings=True):
    """Private attributes, strings and imports, and whatever is imported from a private module."""
    nodes = list(ast.walk(ast.parse(source)))
    pieces = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values[1:]}
    used, own = set(), set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Attribute):
            on_self = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (own if on_self else used).update(filter(is_private, [node.attr]))
        elif isinstance(node, ast.Constant) and strings and node not in pieces:
            if re.fullmatch(r"(?!.*rankwatch)[\w.]+", str(node.value), re.IGNORECASE):
                used.update(filter(is_private, str(node.value).split(".")))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if path[0] != "rankwatch" and any(map(is_private, path)):
                    used.update(filter(is_private, path), path[-1:])
    return {PREFIXES.get(name, name) for name in used - own}


def listed():
    """(Paths that may use them, names)."""
    for environment in ["torch", *OTHERS]:
        for homes, table in tables(environment).items():
            words = " ".join([*table.values(), *(owner for owner in table if isinstance(owner, str))])
            yield tuple(homes.split()), set(re.findall(r"\w+", words))


def test_the_sdk_uses_only_listed_names_and_each_in_its_adapter():
    strays, known = [], list(listed())
    for path in sorted(SDK.rglob("*.py")):
        file = path.relative_to(SDK).as_posix()
        allowed = {name for homes, names in known if file.startswith(homes) for name in names}
        # The checkpoint reader's strings are names in stored files, and it imports no framework for them.
        used = foreign_names(path.read_text(), strings=not file.startswith("checkpoint/"))
        strays += [f"{file}: {name}" for name in sorted(used - allowed)]

    assert not strays, (
        "Use another project's private name only in its adapter, and add it to that adapter's table in "
        "tests/private_names/*_names.py, after the module or object that has it:\n" + "\n".join(strays)
    )


@pytest.mark.parametrize(
    "source",
    [
        "a.b._gone",
        "getattr(a, '_gone', 0)",
        "modules.get('a._gone.b')",
        "import a._gone",
        "from a import _gone",
    ],
)
def test_the_scan_sees_each_way_to_use_a_name(source):
    assert foreign_names(f"self._own = other._own; {source}") == {"_gone"}


@pytest.mark.parametrize(
    "environment",
    ["torch", *(pytest.param(name, marks=pytest.mark.frameworks) for name in ["oldest", *OTHERS])],
)
def test_every_listed_name_is_still_there(tmp_path, environment):
    python = (
        None if environment == "torch" else REPO / ".venvs" / environment.replace("_", "-") / "bin/python"
    )
    table, excused = ("torch", NOT_IN_THE_OLDEST) if environment == "oldest" else (environment, ())
    backend = "jax" if environment == "jax" else "tensorflow"
    env = {"RANKWATCH": None, "KERAS_BACKEND": backend, "LOCAL_RANK": 0, "RANK": 0, "WORLD_SIZE": 1}

    missing = run_job(tmp_path, RESOLVE, table, python=python, env=env).result()

    gone = [f"{name} is gone from {where}" for name, where in missing.items() if name not in excused]
    assert not gone, "Change the adapter, and then its table in tests/private_names:\n" + "\n".join(gone)
