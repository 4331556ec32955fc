"""The errors that end a run with a message and exit status 1."""

from collections.abc import Sequence


class CannotRunError(Exception):
    """The comparison cannot start or go on. The message holds no secret."""


class ForbiddenError(CannotRunError):
    """The server does not let this client do that, and has changed nothing."""


class SwitchFlippedError(CannotRunError):
    """Someone else has flipped the switch since this run last saw it."""

    def __init__(self, url: str, accepted: Sequence[bool] = ()) -> None:
        super().__init__(f"someone else flipped the switch of {url}, and their flip stands.")
        self.accepted = accepted  # If a flip was refused, this says which engines still took it.
