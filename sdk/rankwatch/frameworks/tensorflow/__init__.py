"""The TensorFlow adapter. The Keras adapter tells it of updates through `adapter(session)`."""

import functools
from typing import TYPE_CHECKING

from rankwatch.session.session import Session

if TYPE_CHECKING:
    from rankwatch.frameworks.tensorflow.training import TensorFlowTraining


def install(session: Session) -> None:
    adapter(session)


@functools.cache
def adapter(session: Session) -> "TensorFlowTraining":
    from rankwatch.frameworks.tensorflow.training import TensorFlowTraining

    return TensorFlowTraining(session)
