"""Finds the line of the user's own code that a hook was reached from."""

import functools
import os
import sys
from types import FrameType

from rankwatch.safety import user_text

_OURS = os.path.dirname(os.path.dirname(user_text.__file__)) + os.sep
_NOT_THE_USERS = (_OURS, os.path.dirname(os.__file__), "<")


def users_frame() -> FrameType | None:
    frame = sys._getframe().f_back
    while frame and not _users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def users_line() -> str:
    frame = users_frame()
    return f"{_users_file(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


@functools.lru_cache(maxsize=1024)
def _users_file(path: str) -> str:
    is_users = not path.startswith(_NOT_THE_USERS) and "-packages" not in path
    return user_text.plain_name(os.path.basename(path)) if is_users else ""
