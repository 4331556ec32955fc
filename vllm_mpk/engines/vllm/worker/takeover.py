"""Puts the megakernel in the place of the model runner's CUDA graph, for the steps routed to it."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from vllm_mpk import _C
from vllm_mpk.engines.vllm.engine_core.samplable import has_ordinary_sampler
from vllm_mpk.engines.vllm.messages import Grant, Order, ReportingOutput
from vllm_mpk.engines.vllm.versions import release
from vllm_mpk.engines.vllm.worker.ranks import as_sent
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.executor import Burst
from vllm_mpk.serving.path_choice import Report


def warm_up_bursts(runner: Any) -> None:
    """vLLM's bookkeeping kernel is specialised to a burst's length: 1, 16, or any other."""
    counts = torch.full((1,), -1, dtype=torch.int32, device=runner.device)
    no_request = release().as_request_indices(counts)
    for length in (2, _C.MAX_BURST):
        tokens, starts = counts.long().repeat(1, length), runner.input_buffers.query_start_loc
        runner.postprocess_sampled(no_request, tokens, counts, counts, starts)


class Takeover:
    """The runner still prepares inputs. Its graphs stay captured for other steps."""

    def __init__(self, runner: Any, decoder: Decoder) -> None:
        """The decoder is bound to the runner's memory, and the runner's graphs are captured."""
        self._runner, self._decoder = runner, decoder
        self._order: Order | None = None
        self._inputs: Any = None
        self._logits: torch.Tensor | None = None
        self._burst: Burst | None = None
        self._can_sample = has_ordinary_sampler(runner)
        self._step_started = 0.0
        self._forward_tokens = 0
        # A row may stop early, so only the device knows how many tokens a burst made.
        self._burst_tokens = torch.zeros(_C.MAX_ROWS, dtype=torch.int64, device=runner.device)
        self.launches = 0
        self.bursts: Counter[int] = Counter()

        graphs, state = runner.cudagraph_manager, runner.model_state
        self._divert(graphs, "dispatch", self._dispatch)
        self._divert(graphs, "run_fullgraph", self._launch)
        self._stock_metadata = self._divert(state, "prepare_attn", self._metadata)
        head = release().logits_method(runner)
        self._stock_logits = getattr(*head)
        setattr(*head, self._head)
        self._stock_sample, runner.sample = runner.sample, self._sample

    @property
    def tokens(self) -> int:
        """This waits for the device."""
        return self._forward_tokens + int(self._burst_tokens.sum())

    @contextmanager
    def step(self, order: Order) -> Iterator[None]:
        self._order, self._step_started = order, time.perf_counter()
        try:
            yield
        finally:
            self._order = None

    def report_in(self, output: Any, enabled: bool) -> None:
        """Add the switch and the timings to a step's pending output."""
        started, self._step_started = self._step_started, 0.0
        report = Report(
            enabled=enabled,
            can_sample=self._can_sample,
            is_reference=self._decoder.backend == "reference",
            token_seconds=self._decoder.token_seconds,
            host_seconds=started and time.perf_counter() - started,
        )
        pending = release().unwrapped(output)
        pending.model_runner_output = ReportingOutput.of(pending.model_runner_output, report)

    def _divert(self, owner: Any, name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
        stock = getattr(owner, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return (stock if self._order is None else ours)(*args, **kwargs)

        setattr(owner, name, method)
        return stock

    def _dispatch(self, rows: int, *args: Any, **kwargs: Any) -> Any:
        """Claim a full graph for exactly this batch: the megakernel needs no padding."""
        return BatchExecutionDescriptor(CUDAGraphMode.FULL, rows, rows, uniform_token_count=1)

    def _metadata(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Only a connector would read the attention back end's metadata."""
        self._inputs = inputs
        if self._runner.vllm_config.kv_transfer_config is None:
            return None
        return self._stock_metadata(inputs, *args, **kwargs)

    def _launch(self, descriptor: Any) -> Any:
        assert self._order is not None
        route, grants, _ = self._order
        self.launches += 1
        if not route.burst:
            outputs = self._decoder.step(descriptor.num_reqs, route.batch.longest)
            self._forward_tokens += descriptor.num_reqs
            if not self._runner.is_last_pp_rank:
                return as_sent(outputs)
            self._logits = outputs.logits
            return outputs.hidden
        rows = zip(self._inputs.req_ids, self._inputs.idx_mapping_np, strict=True)
        samplings = [self._sampling(index, grants[name]) for name, index in rows]
        launched = time.perf_counter()
        self._burst = self._decoder.burst(samplings, route.batch.longest)
        self._step_started += time.perf_counter() - launched  # decoding is not the host's time
        self._burst_tokens[: len(samplings)].add_(self._burst.counts)
        self.bursts[self._burst.tokens.shape[1]] += 1
        return self._burst.last.hidden

    def _sampling(self, index: int, grant: Grant) -> Sampling:
        """From the engine's sampler, which also gave an unseeded request its seed."""
        states = self._runner.sampler.sampling_states
        return Sampling(
            budget=grant.budget,
            temperature=float(states.temperature.np[index]),
            top_k=int(states.top_k.np[index]) % states.vocab_size,  # all of it means off
            top_p=float(states.top_p.np[index]),
            min_p=float(states.min_p.np[index]),
            seed=int(states.seeds.np[index]),
            stops=grant.stops,
        )

    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Sampling follows its step at once, and a decode step samples every row, in order."""
        logits, self._logits = self._logits, None
        return self._stock_logits(hidden) if logits is None else logits

    def _sample(self, *args: Any) -> Any:
        burst, self._burst = self._burst, None
        if burst is None:
            return self._stock_sample(*args)
        # The runner advances a row by its one scheduled token, less those rejected.
        rejected = 1 - burst.counts
        output = SamplerOutput(burst.tokens, None, None, burst.counts, rejected)
        return output, burst.counts, rejected
