"""Switches rankwatch on in this process. It imports no framework: it waits for the user to."""

import importlib
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

    from rankwatch.session.session import Session

# The packages whose import loads the adapter of the same name in `frameworks`.
_FRAMEWORKS = {
    *("torch", "accelerate", "deepspeed", "lightning", "megatron", "pytorch_lightning", "transformers"),
    *("jax", "optax", "keras", "mindspore", "tensorflow"),
}
# A namespace package has no loader, so its import cannot be seen.
_INSIDE_NAMESPACE = {"megatron": "megatron.core"}

_active = False
_session: "Session | None" = None


def activate() -> None:
    """Called by the `.pth` file, which can run twice, and by the OpenTelemetry instrumentor."""
    global _active
    if _active or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return
    _active = True
    from rankwatch.safety.guard import guarded

    guarded("rankwatch")(_await_frameworks)()


def deactivate() -> None:
    """Stop recording for good. The hooks stay in place, and do nothing."""
    global _active
    _active = False
    if _session:
        _session.close()


def session() -> "Session | None":
    """This process's session, made on first use; None when rankwatch is off or could not start."""
    if _active and _session is None:
        from rankwatch.safety.guard import guarded

        guarded("rankwatch")(_create_session)()
    return _session


def _await_frameworks() -> None:
    imported = _FRAMEWORKS & sys.modules.keys()
    sys.meta_path.insert(0, _FirstImport(_FRAMEWORKS - imported))
    for name in sorted(imported):
        _await_adapter(name)


class _FirstImport:
    """Puts off importing wrapt until a framework is asked for: while `.pth` files run, the folder that
    holds it may not be on the path yet."""

    def __init__(self, frameworks: set[str]) -> None:
        self._frameworks = frameworks

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> "ModuleSpec | None":
        if name not in self._frameworks:
            return None
        self._frameworks.discard(name)
        from importlib.util import find_spec

        from rankwatch.safety.guard import guarded

        guarded("rankwatch")(_await_adapter)(name)
        # Searched afresh, since wrapt's finder has just been put ahead of this one.
        return find_spec(name)


def _await_adapter(name: str) -> None:
    from rankwatch.safety.patching import when_imported

    when_imported(_INSIDE_NAMESPACE.get(name, name), f"the {name} adapter", _install_adapter)


def _install_adapter(framework: ModuleType) -> None:
    # Some packages put a stand-in for a framework into sys.modules; transformers puts a lazy twin of itself.
    spec = getattr(sys.modules.get(framework.__name__), "__spec__", None)
    is_real = spec is not None and spec is framework.__spec__
    if is_real and (current := session()):
        name = framework.__name__.partition(".")[0]
        importlib.import_module(f"rankwatch.frameworks.{name}").install(current)


def _create_session() -> None:
    global _session
    from rankwatch.probes.standard import install_probes
    from rankwatch.session.session import Session
    from rankwatch.settings.load import load_settings

    _session = Session(load_settings())
    install_probes(_session)
