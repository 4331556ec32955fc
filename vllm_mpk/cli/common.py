"""What the commands share."""

import sys

from rich.console import Console


def plain_console() -> Console:
    """Prompts, answers and names are printed as they are."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def require_gpu(command: str) -> None:
    import torch  # This is slow, and the demo prints its first line before it.

    if not torch.cuda.is_available():
        sys.exit(
            f"vllm-mpk: {command} times the megakernel, so it needs a GPU, and none was found."
        )
