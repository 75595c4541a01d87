"""The Keras adapter. It names the weights and follows `fit`; the backend's adapter sees compiled steps."""

import keras

from rankwatch.safety.guard import warn_once
from rankwatch.safety.patching import observe
from rankwatch.session.session import Session

PART = "the keras adapter"


def install(session: Session) -> None:
    if int(keras.__version__.partition(".")[0]) < 3:
        # Not before it trains: many jobs import Keras only by way of another library.
        message = f"Keras {keras.__version__} is not watched: it takes Keras 3"
        observe(keras.Model, "fit", PART, lambda *_, **__: warn_once(message))
        return
    from rankwatch.frameworks.keras.fitting import Fitting
    from rankwatch.frameworks.keras.optimizers import Optimizers
    from rankwatch.frameworks.keras.saving import follow_saves

    Optimizers(session)
    Fitting(session)
    follow_saves(session)
