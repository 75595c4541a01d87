"""The Megatron-Core adapter."""

from rankwatch.session.session import Session

PART = "the megatron adapter"


def install(session: Session) -> None:
    from rankwatch.frameworks.megatron.training import MegatronTraining

    MegatronTraining(session)
