"""Times made-up prompt chunks on stock, for `--mpk-itl-target`."""

from collections.abc import Iterator
from contextlib import nullcontext
from logging import Logger
from typing import Any

from vllm_mpk.engines.vllm.worker.ranks import from_leader
from vllm_mpk.engines.vllm.worker.synthetic_steps import prompt_step
from vllm_mpk.engines.vllm.worker.timed_steps import STEPS_A_PATH, TimedSteps
from vllm_mpk.ops.body import ceil_div
from vllm_mpk.serving.step_costs import MIN_CHUNK, Load, StepCosts, measure_costs

LONG_CONTEXT, DECODING = 8192, 8  # The cost of context is timed with at most these.


class TimedPrompts(TimedSteps):
    def costs(self, target_ms: float, logger: Logger) -> StepCosts:
        """All workers get the leader's times, so that they go on to time the same chunks."""
        runner = self._runner
        positions = min(LONG_CONTEXT, runner.max_model_len, self._blocks * self._block_size)
        costs = measure_costs(
            target_ms,
            runner.max_num_tokens - runner.vllm_config.num_lookahead_tokens,
            max(1, positions - 2 * self._queries),  # The drafts need positions too.
            lambda start, tokens: from_leader(self._chunk_ms(start, tokens)),
            from_leader(self._position_ms()),
        )
        least_ms = costs.ms(Load(self._queries + MIN_CHUNK))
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

    def _chunk_ms(self, start: int, tokens: int) -> float:
        """Each step has a new request, which takes the place and the blocks of the last one."""
        prompt = self._tokens(start + tokens)
        blocks = list(range(min(self._blocks, ceil_div(len(prompt), self._block_size) + 1)))
        live: list[Any] = []

        def steps() -> Iterator[Any]:
            for index in range(STEPS_A_PATH):
                request = self._request(0, prompt, start, blocks)
                request.req_id += f"_{index}"
                step = prompt_step([request], to_draft=self._queries - 1)
                step.finished_req_ids = {x.req_id for x in live}
                live[:] = [request]
                yield step

        with self._holding(live):
            return self._median_ms(steps(), nullcontext)

    def _position_ms(self) -> float:
        """Compares decode steps with a long context and with almost none."""
        if not (shapes := [x for x in self.shapes() if x[0] <= DECODING and x[1] <= LONG_CONTEXT]):
            return 0.0
        count, context = max(shapes, key=lambda shape: shape[0] * shape[1])

        def step_ms(context: int) -> float:
            with self._decoding(count, context) as names:
                return self._median_step_ms(names, context, nullcontext)

        return (step_ms(context) - step_ms(min(context, MIN_CHUNK))) / (count * context)
