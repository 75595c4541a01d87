"""The private names of other projects that the SDK leans on: one `*_names.py` for each environment.

Each has `TABLES`, which maps the paths in the SDK that may use some names to {owner: "names"}. An owner is a
dotted path, or a function that makes a real object. "a|b" needs either; "a?" serves only other versions.
"""

import functools
import importlib
import pkgutil
from types import SimpleNamespace


def tables(environment):
    return importlib.import_module(f"private_names.{environment}_names").TABLES


def mentioned_in(path):
    """For what a function sets only on hardware, or in a layout, that one CPU process lacks."""
    return SimpleNamespace(**dict.fromkeys(pkgutil.resolve_name(path).__code__.co_names))


def missing(environment):
    """Name -> where it was looked for."""
    gone = {}
    for table in tables(environment).values():
        for owner, names in table.items():
            where = getattr(owner, "__name__", owner)
            try:
                found = owner() if callable(owner) else pkgutil.resolve_name(owner)
            except Exception as error:
                found, where = None, f"{where}, which gives {error!r}"
            for name in names.split():
                if not name.endswith("?") and not any(
                    map(functools.partial(hasattr, found), name.split("|"))
                ):
                    gone[name] = where
    return gone
