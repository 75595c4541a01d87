import contextlib
import os

import pytest

from rig.jobs import QUIET_ENV

# Before any test imports a framework, and so that the developer's own settings reach no test.
for name in [name for name in os.environ if name.startswith(("RANKWATCH", "OTEL_"))]:
    del os.environ[name]
os.environ.update(QUIET_ENV)


@pytest.fixture
def keep():
    """`keep(thing)` returns it, and closes it when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))
