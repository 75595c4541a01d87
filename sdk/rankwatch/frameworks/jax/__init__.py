"""The JAX adapter. Optimizer libraries tell it of their updates through `adapter(session)`."""

import functools
from typing import TYPE_CHECKING

import jax

from rankwatch.session.session import Session

if TYPE_CHECKING:
    from rankwatch.frameworks.jax.training import JaxTraining


_OLDEST = (0, 6, 2)


def install(session: Session) -> None:
    # Many jobs import JAX only by way of another library, and should not hear of its version.
    if jax.__version_info__ >= _OLDEST:
        adapter(session)


@functools.cache
def adapter(session: Session) -> "JaxTraining":
    if jax.__version_info__ < _OLDEST:
        raise RuntimeError(f"JAX {jax.__version__} is older than {'.'.join(map(str, _OLDEST))}")
    from rankwatch.frameworks.jax.training import JaxTraining

    return JaxTraining(session)
