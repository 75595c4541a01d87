import contextlib
import gc
import os
import sys

import pytest

from rig.jobs import QUIET_ENV
from rig.warm import shared_folder

# Before any test imports a framework, and so that the developer's own settings reach no test.
for name in [name for name in os.environ if name.startswith(("RANKWATCH", "OTEL_"))]:
    del os.environ[name]
os.environ.update(QUIET_ENV)
# Tests start hundreds of processes, which must not each compile what they import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Before the workers start, so that they share it.
shared_folder()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import stays for good, so the collector need not walk it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def keep():
    """`keep(thing)` returns it, and closes it when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))
