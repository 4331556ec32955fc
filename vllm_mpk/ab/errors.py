class CannotRunError(Exception):
    """The comparison cannot start or go on. The message is one line, and holds no secret."""
