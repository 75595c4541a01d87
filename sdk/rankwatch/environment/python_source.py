"""Reads settings from Python source without running it."""

import ast
import contextlib
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

_VARIABLE_READ = re.compile(r"""\b(?:environ(?:\[|\.get\()|getenv\()\s*["'](\w+)["']""")
# A function that sets a flag -> the flag's name in a run.
_SETTERS = {
    "manual_seed": "seed",
    "seed_everything": "seed",
    "set_seed": "seed",
    "use_deterministic_algorithms": "deterministic_algorithms",
    "set_float32_matmul_precision": "float32_matmul_precision",
}
_MODULES = ("torch", "pl", "L", "lightning", "transformers", "ms", "mindspore")
_BACKENDS = "torch.backends."
_BUILDS_SETTINGS = re.compile(r"config|cfg|hparams|hyper|settings|defaults|args|options", re.IGNORECASE)
_MAPPINGS = ("dict", "OrderedDict", "ConfigDict", "EasyDict", "SimpleNamespace", "Namespace")
# Under such a name a call's or a class's text may be a secret that scrubbing cannot tell.
_MAY_BE_SECRET = ("key", "pass", "pwd")
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
}
_MAX_OPERAND, _MAX_EXPONENT = 1e30, 128


def python_settings(source: str) -> dict[str, Any]:
    """Constants of the module, of classes and of functions that build a config; calls' keywords; argparse
    defaults; and seeds and torch flags."""
    return {name: value for name, (value, _) in _read(_parse(source)).items()}


def unread_python(source: str) -> list[str]:
    """The lines that `python_settings` does not account for, without comments, layout and docstrings."""
    module = _parse(source)
    read = {node for _, node in _read(module).values()}

    class Blanked(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST | None:
            value = getattr(node, "value", None)
            is_assigned = isinstance(node, ast.Assign | ast.AnnAssign) and value in read
            if is_assigned or (isinstance(node, ast.Expr) and isinstance(value, ast.Constant)):
                return None
            if isinstance(node, ast.Call):
                # Their names stay: they say which call has the setting, and `bias=False` is no default.
                node.keywords.sort(key=lambda keyword: keyword.arg or "")
            return ast.Constant(...) if node in read else self.generic_visit(node)

    return [line for line in ast.unparse(Blanked().generic_visit(module)).splitlines() if line.strip()]


def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.msg}") from error
    except MemoryError as error:
        raise ValueError("nested too deeply") from error


def _read(module: ast.Module) -> dict[str, tuple[Any, ast.expr]]:
    """Each setting's value, and where it is written. The last mention wins."""
    numbers: dict[str, Any] = {}
    constants: dict[str, tuple[Any, ast.expr]] = {}
    for name, node in (pair for statement in module.body for pair in _named_assignments(statement)):
        with contextlib.suppress(ValueError, TypeError, ArithmeticError):
            numbers.pop(name, None)
            constants[name] = _literal(node, numbers), node
            if isinstance(constants[name][0], int | float):
                numbers[name] = constants[name][0]
    # A mapping's keywords are already its keys.
    inside = {inner for _, node in constants.values() for inner in ast.walk(node)}
    found = {}
    for node_with_settings in ast.walk(module):
        if node_with_settings in inside:
            continue
        for name, node in (*_flags_and_defaults(node_with_settings), *_members(node_with_settings)):
            with contextlib.suppress(ValueError, TypeError, ArithmeticError):
                # A name here may be a local one, so the module's numbers are not put in.
                value = _literal(node, {})
                if not (isinstance(value, str) and name.rpartition(".")[2] in _MAY_BE_SECRET):
                    found[name] = value, node
    return found | constants


def variables_read(source: str) -> list[str]:
    return sorted(set(_VARIABLE_READ.findall(source)))


def _assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(node, ast.Assign):
        yield from ((target, node.value) for target in node.targets)
    elif isinstance(node, ast.AnnAssign) and node.value:
        yield node.target, node.value


def _dotted(node: ast.expr) -> str:
    """`cfg.optim["lr"]` is "cfg.optim.lr". Empty for what is no such path."""
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    if (
        isinstance(node, ast.Subscript)
        and isinstance(node.slice, ast.Constant)
        and (owner := _dotted(node.value))
    ):
        return f"{owner}.{node.slice.value!s}"
    return node.id if isinstance(node, ast.Name) else ""


def _named_assignments(statement: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    for target, value in _assignments(statement):
        if (name := _dotted(target)) and not name.startswith(("_", _BACKENDS, "os.environ")):
            yield name.removeprefix("self."), value


def _members(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """What a class, a function that builds a config, or a call sets."""
    if isinstance(node, ast.ClassDef):
        statements = list(node.body)
        if _BUILDS_SETTINGS.search(node.name):
            for method in node.body:
                if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                    statements += method.body
        for statement in statements:
            yield from ((f"{node.name}.{name}", value) for name, value in _named_assignments(statement))
    elif isinstance(node, ast.FunctionDef) and _BUILDS_SETTINGS.search(node.name):
        for statement in node.body:
            yield from _named_assignments(statement)
            if isinstance(statement, ast.Return) and isinstance(statement.value, ast.Dict):
                for key, value in zip(statement.value.keys, statement.value.values, strict=True):
                    if isinstance(key, ast.Constant):
                        yield str(key.value), value
    elif isinstance(node, ast.Call) and _called(node) not in ("", "add_argument", "field", "Field", "print"):
        owner = "" if _called(node) in _MAPPINGS else f"{_called(node)}."
        yield from ((owner + keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg)


def _called(node: ast.Call) -> str:
    return str(getattr(node.func, "attr", None) or getattr(node.func, "id", ""))


def _flags_and_defaults(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for target, value in _assignments(node):
        if isinstance(target, ast.Attribute) and (name := ast.unparse(target)).startswith(_BACKENDS):
            yield name.removeprefix(_BACKENDS), value
    if not isinstance(node, ast.Call) or not node.args:
        return
    function = _called(node)
    # `Generator().manual_seed(1)` seeds only itself.
    is_global = not isinstance(node.func, ast.Attribute) or ast.unparse(node.func.value) in _MODULES
    if function in _SETTERS and is_global:
        yield _SETTERS[function], node.args[0]
    elif function == "add_argument":
        flags = [str(each.value) for each in node.args if isinstance(each, ast.Constant)]
        defaults = [keyword.value for keyword in node.keywords if keyword.arg == "default"]
        if flags and defaults:
            yield max(flags, key=len).lstrip("-"), defaults[0]


def _literal(node: ast.expr, numbers: dict[str, Any]) -> Any:
    """Also takes arithmetic, a dataclass's `field`, and `dict(a=1)`, as MMEngine's configs have it."""
    if isinstance(node, ast.Call) and _called(node) in _MAPPINGS and not node.args:
        if sum(keyword.arg is None for keyword in node.keywords) > 1:
            raise ValueError("several mappings are merged")
        return {keyword.arg: _literal_or_source(keyword.value, numbers) for keyword in node.keywords}
    if isinstance(node, ast.Call) and _called(node) in ("field", "Field"):
        for keyword in node.keywords:
            if keyword.arg == "default":
                return _literal(keyword.value, numbers)
            if keyword.arg == "default_factory" and isinstance(keyword.value, ast.Lambda):
                return _literal(keyword.value.body, numbers)
    if isinstance(node, ast.Dict) and None not in node.keys:
        keys = [ast.literal_eval(key) for key in node.keys if key]
        return {key: _literal_or_source(value, numbers) for key, value in zip(keys, node.values, strict=True)}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item, numbers) for item in node.elts]
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = (
            numbers.get(side.id) if isinstance(side, ast.Name) else _literal(side, numbers)
            for side in (node.left, node.right)
        )
        limit = _MAX_EXPONENT if isinstance(node.op, ast.Pow | ast.LShift) else _MAX_OPERAND
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            raise TypeError("no number")
        if abs(left) > _MAX_OPERAND or abs(right) > limit:
            raise OverflowError
        return _ARITHMETIC[type(node.op)](left, right)
    return ast.literal_eval(node)


def _literal_or_source(node: ast.expr, numbers: dict[str, Any]) -> Any:
    try:
        return _literal(node, numbers)
    except (ValueError, TypeError, ArithmeticError):
        return ast.unparse(node)
