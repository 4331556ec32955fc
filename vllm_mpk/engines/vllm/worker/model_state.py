"""The part of vLLM's model runner that prepares a step's model-specific inputs."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_mpk.runtime.executor import Burst, Rounds


class MpkModelState(DefaultModelState):
    """Skips the inputs that a megakernel step does not read, and gives the sampler its logits."""

    is_launching = False
    skips_metadata = False
    metadata_mode: CUDAGraphMode | None = None  # If set, it replaces the mode that was dispatched.
    input_batch: Any = None
    kernel_logits: torch.Tensor | None = None
    last_burst: Burst | Rounds | None = None
    observer: Callable[[torch.Tensor, torch.Tensor], None] | None = None

    def prepare_attn(self, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        self.input_batch = input_batch
        if self.metadata_mode is not None:
            return super().prepare_attn(input_batch, self.metadata_mode, *args[1:], **kwargs)
        return None if self.skips_metadata else super().prepare_attn(input_batch, *args, **kwargs)

    def prepare_inputs_embeds(self, *args: Any, **kwargs: Any) -> Any:
        """No step with media comes to the kernel, which looks the tokens up itself."""
        return None if self.is_launching else super().prepare_inputs_embeds(*args, **kwargs)

    def compute_sample_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.logits_or(self.model.compute_logits, hidden)

    def logits_or(self, head: Callable[..., torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        """Sampling follows its step at once, and a decode step samples every row, in order."""
        logits, self.kernel_logits = self.kernel_logits, None
        if logits is None:
            logits = head(hidden)
        if self.observer:
            self.observer(hidden, logits)
        return logits
