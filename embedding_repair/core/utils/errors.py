"""The exceptions that are shown to users without a traceback."""


class RepairError(Exception):
    """Invalid input. The message names the cause."""


class UnsupportedModelError(RepairError):
    """The architecture lacks what a step needs, so an optional step is skipped.

    Raise it after checking a property of the model, never in place of another exception.
    """


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message, or the exception's class name if it is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
