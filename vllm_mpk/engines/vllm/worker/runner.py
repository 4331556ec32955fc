"""vLLM's model runner, with the megakernel in the place of its CUDA graph for chosen steps."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from vllm_mpk import _C
from vllm_mpk.engines.vllm import patches, releases
from vllm_mpk.engines.vllm.messages import TokenBudget, WorkerStats
from vllm_mpk.engines.vllm.worker.adjustments import SamplerAdjustments
from vllm_mpk.engines.vllm.worker.model_state import MpkModelState
from vllm_mpk.engines.vllm.worker.outputs import PendingOutput
from vllm_mpk.engines.vllm.worker.ranks import as_sent
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.executor import Burst, Rounds

if current_platform.is_cpu():
    from vllm.v1.worker.cpu.model_runner import CPUModelRunner as ModelRunner
else:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as ModelRunner


class MpkModelRunner(ModelRunner):
    """The runner still prepares the inputs. Its graphs stay captured for other steps."""

    pending_burst: Burst | Rounds | None = None
    pending_drafts: torch.Tensor | None = None

    def use_our_model_state(self) -> None:
        """Call this right after the model has loaded, while nothing else holds its state."""
        state, stock, ours = vars(self)["model_state"], DefaultModelState, MpkModelState
        if self.model_config.is_hybrid:  # Older releases lack this class.
            from vllm_mpk.engines.vllm.worker import hybrid_state

            stock, ours = hybrid_state.MambaHybridModelState, hybrid_state.MpkHybridModelState
        if type(state) is not stock:
            raise UnsupportedError(f"the model keeps a state of its own ({type(state).__name__})")
        self.model_state = ours(self.vllm_config, state.model, self.encoder_cache, self.device)

    @contextmanager
    def launching(self, launcher: Any) -> Iterator[None]:
        """Runs the steps of this block on the megakernel, by this stand-in for the graphs."""
        graphs = vars(self)["cudagraph_manager"]
        self.cudagraph_manager, self.model_state.is_launching = launcher, True
        # Only a KV connector would read the attention back end's metadata.
        self.model_state.skips_metadata = self.vllm_config.kv_transfer_config is None
        try:
            yield
        finally:
            self.cudagraph_manager, self.model_state.is_launching = graphs, False
            self.model_state.skips_metadata, self.model_state.metadata_mode = False, None

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        burst, self.pending_burst = self.pending_burst, None
        if burst is None:
            return super().sample(*args, **kwargs)
        self.model_state.last_burst = burst
        # The runner advances a request by its scheduled tokens, less those rejected.
        rejected = 1 + self.num_speculative_steps - burst.counts
        logprobs = None
        if isinstance(burst, Burst) and burst.logits is not None:  # Older releases never get here.
            from vllm_mpk.engines.vllm.worker.logprobs import burst_logprobs

            logprobs = burst_logprobs(self.sampler, self.model_state.input_batch, burst)
        output = SamplerOutput(burst.tokens, logprobs, None, burst.counts, rejected)
        return output, burst.counts, rejected

    def drafts_or(self, propose: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        drafts, self.pending_drafts = self.pending_drafts, None
        return propose(*args, **kwargs) if drafts is None else drafts

    def warm_up_bursts(self) -> None:
        """vLLM's bookkeeping kernel is specialised to a burst's length: 1, 16, or any other."""
        counts = torch.full((1,), -1, dtype=torch.int32, device=self.device)
        no_request = counts.long() if releases.series() > releases.OLDEST else counts
        for length in (2, _C.MAX_BURST):
            tokens, starts = counts.long().repeat(1, length), self.input_buffers.query_start_loc
            self.postprocess_sampled(no_request, tokens, counts, counts, starts)

    def adjustments(self, decoder: Decoder) -> SamplerAdjustments | None:
        is_possible = decoder.graph.adjusts_logits and self.has_ordinary_sampler()
        return SamplerAdjustments(self.sampler) if is_possible else None

    def adapter_slots(self) -> list[int | None]:
        """Returns each request's LoRA slot or None. vLLM has just loaded the step's adapters."""
        ids = self.lora_state.lora_ids[self.model_state.input_batch.idx_mapping_np].tolist()
        loaded = self.model.lora_manager.lora_index_to_id
        return [loaded.index(x) if x else None for x in ids]

    def has_ordinary_sampler(self) -> bool:
        """Returns whether the kernel's sampler can stand in for this runner's."""
        from vllm.v1.worker.gpu.sample.sampler import Sampler

        sampler, built_in = self.sampler, "vllm.v1.worker.gpu.sample."
        processors = getattr(sampler, "logits_processors", ())
        return type(sampler) is Sampler and not (
            self.use_pp  # The first stage would need each token of a burst.
            or self.vllm_config.kv_transfer_config  # A connector counts scheduled tokens.
            or sampler.use_fp64_gumbel
            or sampler.compute_nans
            or any(not type(x).__module__.startswith(built_in) for x in processors)
            or getattr(sampler, "return_sampling_mask", False)
            or getattr(sampler, "trace_replay_state", None) is not None
            or getattr(self, "masked_token_ids", None) is not None
        )


class Launcher:
    """Stands in for the runner's CUDA graph manager during a step, and counts what it launches."""

    def __init__(self, runner: MpkModelRunner, decoder: Decoder) -> None:
        """The decoder must be bound to the runner's memory."""
        self._runner, self._decoder = runner, decoder
        self.decoders = [decoder]  # The last one runs the bursts.
        self.adapted: Decoder | None = None  # It runs the steps that have a LoRA adapter.
        self._graphs = runner.cudagraph_manager
        self.max_queries = decoder.graph.max_queries
        self.has_head = bool(decoder.graph.logits.size)
        self.can_sample = self.has_head and releases.is_tested() and runner.has_ordinary_sampler()
        self.adjustments = runner.adjustments(decoder) if decoder.tables else None
        self._uses_mrope = runner.model_config.uses_mrope
        self._longest = self._rounds = 0
        self._budgets: dict[str, TokenBudget] = {}
        self.launch_seconds = 0.0  # The last burst's launch held the host for this long.
        self.reset_counts()
        if not hasattr(DefaultModelState, "compute_sample_logits"):
            patches.sample_from_model_state(runner.model, runner.model_state)

    def reset_counts(self) -> None:
        self.launches = self._lora_launches = self._forward_tokens = 0
        self.bursts: Counter[int] = Counter()
        # A row may stop early, so only the device knows how many tokens a burst made.
        device = self._runner.device
        self._burst_tokens = torch.zeros(_C.MAX_WIDE_ROWS, dtype=torch.int64, device=device)

    def counts(self) -> dict[str, Any]:
        """This waits for the device."""
        return {
            "tokens": self._forward_tokens + int(self._burst_tokens.sum()),
            "launches": self.launches,
            "bursts": dict(sorted(self.bursts.items())),
            **({"lora_launches": self._lora_launches} if self.adapted else {}),
        }

    @contextmanager
    def step(
        self, longest: int, budgets: dict[str, TokenBudget], rounds: int = 1
    ) -> Iterator[None]:
        """Without budgets the kernel stops at the logits, and vLLM samples."""
        self._longest, self._budgets = longest, budgets if self.can_sample else {}
        self._rounds, self.launch_seconds = rounds, 0.0
        with self._runner.launching(self):
            yield

    def wrap_output(self, output: Any, stats: WorkerStats | None) -> PendingOutput:
        return PendingOutput(output, [*self.decoders, *filter(None, [self.adapted])], stats)

    @property
    def token_seconds(self) -> float | None:
        return (self._decoder if self.adapted else self.decoders[-1]).token_seconds

    def __getattr__(self, name: str) -> Any:
        return getattr(self._graphs, name)

    def dispatch(self, num_reqs: int, *args: Any, **kwargs: Any) -> Any:
        """Claims a full graph for exactly this batch, since the megakernel needs no padding."""
        mode = CUDAGraphMode.FULL
        return BatchExecutionDescriptor(mode, num_reqs, num_reqs, uniform_token_count=1)

    def run_fullgraph(self, descriptor: Any) -> Any:
        self.launches += 1
        self._decoder = self.decoders[0]
        if self.adapted:
            self._choose_by_adapters(self.adapted)
        return self._burst() if self._budgets else self._forward(descriptor.num_reqs)

    def _choose_by_adapters(self, adapted: Decoder) -> None:
        """A step without adapters takes the very kernels of a server without LoRA."""
        slots = self._runner.adapter_slots()
        if any(slot is not None for slot in slots):
            adapted.use_adapters(slots)
            self._decoder = adapted
            self._lora_launches += 1

    def _forward(self, rows: int) -> Any:
        outputs = self._decoder.step(rows, self._longest)
        self._forward_tokens += rows
        if not self._runner.is_last_pp_rank:
            return as_sent(outputs)
        if self.has_head:
            self._runner.model_state.kernel_logits = outputs.logits
        return outputs.hidden

    def _burst(self) -> torch.Tensor:
        samplings, started = self._samplings(), time.perf_counter()
        burst = self._decoder.burst(samplings, self._longest, self._wants_logprobs())
        self._runner.pending_burst = burst
        self.launch_seconds = time.perf_counter() - started
        self._burst_tokens[: len(samplings)].add_(burst.counts)
        self.bursts[burst.tokens.shape[1]] += 1
        return burst.last.hidden

    def _wants_logprobs(self) -> bool:
        indices = self._runner.model_state.input_batch.idx_mapping_np
        return bool(self.adjustments and self._runner.sampler.get_logprobs_dims(indices))

    def _samplings(self) -> list[Sampling]:
        batch = self._runner.model_state.input_batch
        requests = zip(batch.req_ids, batch.idx_mapping_np, strict=True)
        return [self._sampling(index, self._budgets[name]) for name, index in requests]

    def _sampling(self, index: int, budget: TokenBudget) -> Sampling:
        """Reads a request's settings from vLLM's sampler, which gave an unseeded one its seed."""
        states = self._runner.sampler.sampling_states
        # vLLM draws a token's noise by its index, and the kernel by its position, which M-RoPE
        # offsets. With the same seed, it would then repeat the noise of another of vLLM's draws.
        state = self._runner.model_state
        offset = state.get_mrope_position_delta(index) if self._uses_mrope else 0
        return Sampling(
            budget=budget.tokens,
            temperature=float(states.temperature.np[index]),
            top_k=int(states.top_k.np[index]) % states.vocab_size,  # All of it means off.
            top_p=float(states.top_p.np[index]),
            min_p=float(states.min_p.np[index]),
            seed=int(states.seeds.np[index]) + offset,
            stops=budget.stop_tokens,
            adjustment=self.adjustments.of(index) if self.adjustments else None,
        )
