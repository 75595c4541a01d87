"""Finds the line of the user's own code that a hook was reached from."""

import os
import sys

from rankwatch.safety import user_text

_OURS = os.path.dirname(os.path.dirname(user_text.__file__)) + os.sep
_NOT_THE_USERS = (_OURS, os.path.dirname(os.__file__), "<")


def users_line() -> str:
    frame = sys._getframe().f_back
    while frame:
        path = frame.f_code.co_filename
        if not path.startswith(_NOT_THE_USERS) and "-packages" not in path:
            return user_text.plain_name(f"{os.path.basename(path)}:{frame.f_lineno}")
        frame = frame.f_back
    return ""
