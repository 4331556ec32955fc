"""vLLM's own scheduler, with each step's route attached."""

import functools
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_mpk.engines.vllm.policy import Batch, choose_route
from vllm_mpk.engines.vllm.settings import Settings


class MpkScheduler(Scheduler):
    def __new__(cls, *, vllm_config: Any, **kwargs: Any) -> "MpkScheduler":
        # Naming a scheduler class bypasses vLLM's choice of a base, so it is made here.
        base = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
        if name := Settings.of(vllm_config).base_scheduler:
            base = resolve_obj_by_qualname(name)
        return object.__new__(type(cls.__name__, (cls, base), {}))

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        step = super().schedule(*args, **kwargs)
        if step.num_scheduled_tokens:
            step.mpk_route = choose_route(self._describe(step.num_scheduled_tokens))
        return step

    def _describe(self, scheduled: dict[str, int]) -> Batch:
        """The requests' counts already include this step."""
        requests = [self.requests[name] for name in scheduled]
        decoding = (
            tokens == 1
            and request.num_computed_tokens > request.num_prompt_tokens
            and not request.is_prefill_chunk
            for request, tokens in zip(requests, scheduled.values(), strict=True)
        )
        return Batch(
            rows=len(requests),
            decode_rows=sum(decoding),
            longest=max(request.num_computed_tokens for request in requests),
            has_lora=any(request.lora_request for request in requests),
            has_layerwise_connector=self._has_layerwise_connector,
        )

    @functools.cached_property
    def _has_layerwise_connector(self) -> bool:
        """Such a connector runs Python between layers. vLLM's full graphs rule it out too."""
        return self.connector is not None and self.connector.requires_piecewise_for_cudagraph(
            self.vllm_config.kv_transfer_config.kv_connector_extra_config
        )
