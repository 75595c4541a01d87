"""Lightning under its older name, which is a separate copy of the same code."""

from rankwatch.frameworks import lightning
from rankwatch.session.session import Session


def install(session: Session) -> None:
    lightning.install(session, "pytorch_lightning")
