"""Times made-up prompt chunks on stock, for `--mpk-itl-target`."""

import statistics
import time
from contextlib import nullcontext
from dataclasses import replace
from logging import Logger, LoggerAdapter
from typing import Any

from vllm_mpk.engines.vllm.worker.ranks import from_leader
from vllm_mpk.engines.vllm.worker.timed_prefill import TimedPrefill
from vllm_mpk.serving.prefill_routing import PrefillRouting
from vllm_mpk.serving.step_costs import MIN_CHUNK, Load, StepCosts, kernel_ms, measure_costs

LONG_CONTEXT, DECODING = 8192, 8  # The cost of context is timed with at most these.
TILE_ENDS = (128, 256, 384, 512)  # A GEMM pads its rows to these.


class TimedPrompts(TimedPrefill):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._host_ms: list[float] = []  # Each step took the host so long to launch.

    def costs(
        self, target_ms: float, routing: PrefillRouting | None, logger: Logger | LoggerAdapter[Any]
    ) -> StepCosts:
        """All workers get the leader's times, so that they go on to time the same chunks."""
        runner = self._runner
        positions = min(LONG_CONTEXT, runner.max_model_len, self._blocks * self._block_size)
        position_ms = from_leader(self._position_ms())
        self._host_ms.clear()
        # The time jumps past a tile of the GEMMs, and past the largest CUDA graph.
        edges = *TILE_ENDS, runner.compilation_config.max_cudagraph_capture_size
        costs = measure_costs(
            target_ms,
            runner.max_num_tokens - runner.vllm_config.num_lookahead_tokens,
            max(1, positions - 2 * self._queries),  # The drafts need positions too.
            lambda start, tokens: from_leader(self._chunk_ms(start, tokens, nullcontext)),
            position_ms,
            tuple(size + past for size in edges if size for past in (0, 1)),
        )
        costs = replace(costs, host_ms=from_leader(statistics.median(self._host_ms)))
        least = Load(self._queries).with_chunk(0, MIN_CHUNK)
        least_ms = min(costs.ms(least), kernel_ms(routing, least))
        if least_ms > target_ms:
            logger.warning(
                "--mpk-itl-target %g cannot be met: a step with one decoding request and the "
                "smallest chunk of a prompt takes %.1f ms. Prompts will be fed slowly, in steps of "
                "about that time. Raise the target.",
                target_ms,
                least_ms,
            )
        else:
            logger.info(
                "Prompts are paced for steps of %g ms. The smallest chunk takes %.1f ms.",
                target_ms,
                least_ms,
            )
        return costs

    def _submit(self, *args: Any) -> Any:
        started, output = time.perf_counter(), super()._submit(*args)
        self._host_ms.append(1e3 * (time.perf_counter() - started))
        return output

    def _position_ms(self) -> float:
        """Compares decode steps with a long context and with almost none."""
        if not (shapes := [x for x in self.shapes() if x[0] <= DECODING and x[1] <= LONG_CONTEXT]):
            return 0.0
        count, context = max(shapes, key=lambda shape: shape[0] * shape[1])

        def step_ms(context: int) -> float:
            with self._decoding(count, context) as names:
                return self._median_step_ms(names, context, nullcontext)

        return (step_ms(context) - step_ms(min(context, MIN_CHUNK))) / (count * context)
