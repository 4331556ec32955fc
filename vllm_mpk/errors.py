class UnsupportedError(ValueError):
    """The megakernel cannot run this model or configuration. The message names the cause."""
