class UnsupportedError(ValueError):
    """The megakernel cannot run this model or configuration. The message names the cause."""


class KernelTimeoutError(RuntimeError):
    """A wait in the megakernel ran out. The message names the task, and the event or rank."""
