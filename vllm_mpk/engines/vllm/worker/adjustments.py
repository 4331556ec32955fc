"""Reads a request's penalties, logit_bias and min_tokens from the state of vLLM's sampler."""

from typing import Any

from vllm_mpk.ops.sampling import Adjustment, AdjustmentTables


class SamplerAdjustments:
    """The kernel reads the sampler's own tables, which vLLM updates from each step's tokens."""

    def __init__(self, sampler: Any) -> None:
        self._penalties = sampler.penalties_state
        by_name = {type(x).__name__: x for x in sampler.logits_processors}
        self._biases = by_name["LogitBiasState"]

    @property
    def tables(self) -> AdjustmentTables:
        return AdjustmentTables(
            self._penalties.output_bin_counts,
            self._penalties.prompt_bin_mask,
            self._biases.logit_bias_token_ids.gpu,
            self._biases.logit_bias.gpu,
            self._biases.stop_token_ids.gpu,
        )

    def of(self, index: int) -> Adjustment | None:
        penalties, biases = self._penalties, self._biases
        if not (penalties.use_penalty[index] or biases.use_logit_bias[index]):
            return None
        return Adjustment(
            table_row=int(index),
            repetition=float(penalties.repetition_penalty.np[index]),
            frequency=float(penalties.frequency_penalty.np[index]),
            presence=float(penalties.presence_penalty.np[index]),
            biases=int(biases.num_logit_bias.np[index]),
            stops=int(biases.num_stop_token_ids.np[index]),
            min_length=int(biases.min_lens.np[index]),
        )
