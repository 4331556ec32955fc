"""The newest release. An older one overrides what it does otherwise."""

from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any


class Release:
    own_sampler_requests: tuple[str, ...] = ()  # `needs_own_sampler`, in words
    kv_layouts: tuple[str, ...] = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")  # tested

    def use_cpu_platform(self) -> None:
        """Whatever it takes beyond `CPU_VARIABLES`."""

    def patch_for_cpu(self) -> None:
        """Whatever it takes beyond cpu.py."""

    def add_serve_flags(self, parser: ArgumentParser) -> Any:
        from vllm.entrypoints.common.cli_args import make_arg_parser

        return make_arg_parser(parser)

    def unsupported(self, config: Any) -> Iterator[str]:
        if config.aux_output_config.enabled:
            yield "auxiliary model output is not supported"

    # The model runner

    def extends_kv_cache(self, config: Any) -> bool:
        """Whether the cache gets its final size after warm-up."""
        return config.cache_config.enable_extensible_kv_cache

    def kv_layout(self, config: Any) -> str:
        return config.cache_config.get_resolved_kv_cache_layout().name

    def kv_caches(self, runner: Any) -> dict[str, Any]:
        """By layer. These views are in the scheduler's blocks; a layer's own may not be."""
        return runner.kv_caches_by_layer

    def logits_method(self, runner: Any) -> tuple[Any, str]:
        """The owner and the name of what the sampler's logits come from."""
        return runner.model_state, "compute_sample_logits"

    def unwrapped(self, output: Any) -> Any:
        """The runner's own pending output, which --enable-logging-iteration-details wraps."""
        return getattr(output, "_output", output)

    def as_request_indices(self, tensor: Any) -> Any:
        return tensor.long()

    def changes_sampling(self, runner: Any) -> bool:
        sampler, built_in = runner.sampler, "vllm.v1.worker.gpu.sample."
        return (
            any(
                not type(step).__module__.startswith(built_in) for step in sampler.logits_processors
            )
            or sampler.return_sampling_mask
            or sampler.trace_replay_state is not None
            or runner.masked_token_ids is not None
        )

    # The scheduler

    def needs_own_sampler(self, settings: Any) -> bool:
        """Whether settings that the kernel honours are still wrong in a burst."""
        return False

    def most_running(self, scheduler: Any) -> int:
        return scheduler.max_num_active_reqs

    def hold_finishing(self, scheduler: Any, requests: Iterator[Any]) -> None:
        """Keep these out of the next step, since bursts in flight reach their last token."""

    def count_steps_in_flight(self, request: Any, steps: int) -> None:
        request.num_output_placeholder_steps += steps

    def settle_preempted(self, request: Any, budget: int, decoded: int, overlapped: bool) -> bool:
        """If a preemption has reset the counts since a burst was granted, correct the rest."""
        if not request.num_stale_output_tokens:
            return False
        request.num_stale_output_tokens -= budget - 1
        return True
