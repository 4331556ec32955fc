from collections.abc import Mapping


class UnsupportedError(ValueError):
    """The megakernel cannot run this model or configuration. The message names the cause."""


class KernelTimeoutError(RuntimeError):
    """A wait in the megakernel ran out. The message names the task, and the event or rank."""


def refuse_used(name: str, features: Mapping[str, object]) -> None:
    """Raises for the first of these features that the named layer uses."""
    for feature, used in features.items():
        if used:
            raise UnsupportedError(f"{name} uses {feature}")


def first_line(error: Exception) -> str:
    """A compiler's report would spread a cause over many lines of the log."""
    return str(error).partition("\n")[0].removesuffix(":")


def describe_bytes(count: float) -> str:
    """Errors, the log and `check` all give sizes so."""
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
