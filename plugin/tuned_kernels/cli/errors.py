"""The error that a command ends with."""


class CommandError(Exception):
    """Input that a command cannot use. The message names the cause, and the exit status is 2."""
