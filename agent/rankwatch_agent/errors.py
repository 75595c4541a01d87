"""The error that users see."""


class CommandError(Exception):
    """A command cannot do its job. The message is one line that names the cause; the exit status is 2."""
