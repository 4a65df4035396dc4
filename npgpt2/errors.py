"""The exceptions of npgpt2. Each has a one-line message that names the cause."""


class Error(Exception):
    """Base class of every exception that npgpt2 raises."""


class InputError(Error, ValueError):
    """An invalid value: ids, text, an option, a config, or a file that the user named."""


class CheckpointError(Error):
    """A model that cannot be found, read or written."""


class ResourceError(Error):
    """The machine lacks something that the job needs: a package, a GPU, or memory."""


class NumericalError(Error):
    """The model produced NaN or infinity."""

    def __init__(self, message: str = "the logits contain NaN or infinity: trace shows the source") -> None:
        super().__init__(message)


def collapse_whitespace(value: object) -> str:
    """Return `str(value)` on one line, stripped, with each run of whitespace as one space."""
    return " ".join(str(value).split())
