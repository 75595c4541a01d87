"""Finds the exception that ends this process, without replacing `sys.excepthook`."""

import sys
import traceback

from rankwatch.liveness.stacks import stack_of, with_code
from rankwatch.safety.scrub import scrub_text
from rankwatch.safety.user_text import packable
from rankwatch.schema.liveness import Frame

_MAX_TEXT_CHARS = 600


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive) or "ipykernel" in sys.modules


def uncaught_exception() -> Exception | None:
    """Any thread may ask. The exit handlers of multiprocessing run while the exception is in flight."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit) and error.code:
        # torch.multiprocessing.spawn turns an exception into an exit status.
        error = error.__context__
    if error is None and not is_interactive():
        # Test runners also leave the exceptions that they caught there.
        last: BaseException | None = getattr(sys, "last_value", None)
        outermost = last and last.__traceback__ and last.__traceback__.tb_frame.f_code.co_name
        error = last if outermost in ("<module>", "_run_module_as_main") else None
    return error if isinstance(error, Exception) else None


def summary(error: Exception) -> str:
    text = " ".join(scrub_text("".join(traceback.format_exception_only(error))).split())
    if len(text) > _MAX_TEXT_CHARS:
        # A data worker's exception comes with its whole traceback, which has the cause last.
        text = f"{text[: _MAX_TEXT_CHARS // 2]} ... {text[-_MAX_TEXT_CHARS // 2 :]}"
    return packable(text)


def is_out_of_memory(error: Exception) -> bool:
    text = summary(error).lower()
    return isinstance(error, MemoryError) or any(
        words in text for words in ("out of memory", "can't allocate memory", "outofmemoryerror")
    )


def raised_at(error: Exception) -> list[Frame]:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return with_code(
        stack_of((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)
    )
