"""Finds the models whose parameters an optimizer holds, and names them as the user does."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from rankwatch.frameworks.torch.ddp import ddp_layout
from rankwatch.frameworks.torch.layout import DISCOVERY, Layout, Place
from rankwatch.frameworks.torch.patching import observe
from rankwatch.safety.guard import guarded

# The attributes under which torch's wrappers keep the user's module.
_WRAPPED_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
ORDINARY = Layout()

# Adapters add to these two. The classes that keep the user's module as `module`:
wrapper_classes: list[type] = [nn.parallel.DistributedDataParallel, nn.DataParallel]
# Given a module and the layout around it, each gives the layout that begins there, or None.
layout_makers: list[Callable[[nn.Module, Layout], Layout | None]] = [ddp_layout]

# By the id of their module. They are kept, as a process group cannot be asked once it is destroyed.
_layouts: dict[int, Layout] = {}


class ModuleRegistry:
    """Every live module that holds a parameter or a submodule, by weak reference."""

    def __init__(self) -> None:
        # Those that have gained a part and still live. A slice of a ModuleList, made in `forward`, soon dies.
        self.changed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        # By id: a module that defines equality may not be hashable.
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        remember = guarded(DISCOVERY)(self.remember)

        def on_registration(module: nn.Module, _name: str, part: Any) -> None:
            # FSDP1 registers its parameters again after every pass.
            if not torch.compiler.is_compiling() and not _is_flattened(part):
                remember(module)

        module_hooks.register_module_parameter_registration_hook(on_registration)
        module_hooks.register_module_module_registration_hook(on_registration)
        # Copies and unpickled models register nothing.
        observe(nn.Module, "__setstate__", DISCOVERY, lambda module, *_: self.remember(module))

    def remember(self, module: nn.Module) -> None:
        self.changed[id(module)] = module

    def take_changes(self) -> None:
        while self.changed:
            with contextlib.suppress(KeyError):
                self._modules.update([self.changed.popitem()])

    def roots_holding(self, parameter_ids: set[int]) -> list[nn.Module]:
        """The fewest outermost modules that hold these parameters, in the order of their making."""
        modules = [module for module in list(self._modules.values()) if "_modules" in vars(module)]
        children = {id(child) for module in modules for child in module._modules.values()}
        held = {
            id(root): (root, {id(parameter) for _, _, parameter, _ in walk(root)})
            for root in modules
            # The wrapper that `replicate` hides holds the model's parameters in a list, without names.
            if id(root) not in children and not isinstance(unwrapped(root), nn.ParameterList)
        }

        def fit(key: int) -> tuple[int, int, bool]:
            root, ids = held[key]
            return len(ids & remaining), -len(ids), unwrapped(root) is not None

        chosen, remaining = set(), set(parameter_ids)
        candidates = [key for key, (_, ids) in held.items() if ids & remaining]
        while candidates:
            best = max(candidates, key=fit)
            chosen.add(best)
            remaining -= held[best][1]
            candidates = [key for key in candidates if held[key][1] & remaining]
        return [root for key, (root, _) in held.items() if key in chosen]


def _is_flattened(part: Any) -> bool:
    # A module is not asked: its `__getattr__` is the user's code, and may raise anything.
    return isinstance(part, torch.Tensor) and hasattr(part, "_fsdp_flattened")


def unwrapped(module: nn.Module) -> nn.Module | None:
    """The user's module directly inside a wrapper; None for any other module."""
    children = module._modules
    if isinstance(module, tuple(wrapper_classes)):
        return children.get("module")
    return next((children[name] for name in _WRAPPED_ATTRIBUTES if name in children), None)


def layout_at(module: nn.Module, outer: Layout = ORDINARY) -> Layout:
    if id(module) in _layouts:
        return _layouts[id(module)]
    for make in layout_makers:
        if (layout := make(module, outer)) is not None:
            _layouts[id(module)] = layout
            weakref.finalize(module, _layouts.pop, id(module), None).atexit = False
            return layout
    return outer


def walk(
    module: nn.Module, prefix: str = "", layout: Layout = ORDINARY, seen: set[int] | None = None
) -> Iterator[tuple[str, nn.Module, torch.Tensor, Layout]]:
    """(name, owner, parameter, layout) in the model's order, with wrappers left out of the names."""
    seen = set() if seen is None else seen
    if id(module) in seen:
        return
    seen.add(id(module))
    layout = layout_at(module, layout)
    for attribute in layout.attributes(module):
        if (parameter := layout.parameter(module, attribute)) is not None:
            yield prefix + attribute, module, parameter, layout
    inner = unwrapped(module)
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, prefix if child is inner else f"{prefix}{name}.", layout, seen)


def places(roots: Iterable[tuple[str, nn.Module]]) -> list[Place]:
    """The parameters of (prefix, root) pairs. A tied one appears once, under its first name; a root
    whose names are taken gets its class's name in front."""
    found: list[Place] = []
    seen: set[int] = set()
    names: set[str] = set()
    for position, (prefix, root) in enumerate(roots):
        own = [entry for entry in walk(root) if id(entry[2]) not in seen]
        kind = type(innermost(root)).__name__
        options = (prefix, f"{prefix}{kind}.", f"{prefix}{kind}{position}.")
        prefix = next(
            (start for start in options if names.isdisjoint(start + each[0] for each in own)), prefix
        )
        for name, owner, parameter, layout in own:
            if id(parameter) not in seen or layout.flattens:
                seen.add(id(parameter))
                names.add(prefix + name)
                attribute = sys.intern(name.rpartition(".")[2])
                found.append(Place(prefix + name, weakref.ref(owner), attribute, layout, position))
    return found


def innermost(module: nn.Module) -> nn.Module:
    while (inner := unwrapped(module)) is not None:
        module = inner
    return module
