"""Decodes a prefilled batch to its end, as transformers' own loop would."""

from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from vllm_mpk import _C
from vllm_mpk.engines.pytorch.arguments import Plan
from vllm_mpk.engines.pytorch.runner import Batch


class Loop:
    def __init__(self, batch: Batch, plan: Plan) -> None:
        self._batch, self._plan = batch, plan
        self._all_rows = list(range(len(plan.prompts)))
        self._unfinished = set(self._all_rows)
        self._columns: list[list[int]] = []  # Each has one new token for every row.
        self._joined = plan.input_ids.long()  # Columns are joined to the prompts on demand.
        self._streamed = 0
        self._padding = int(plan.config._pad_token_tensor) if plan.eos else 0
        self._sampling = plan.sampling()
        self._seeds = [0] * len(plan.prompts)
        if self._sampling and self._sampling.temperature:
            self._seeds = torch.randint(2**62, (len(plan.prompts),)).tolist()
        self._scores: list[torch.Tensor] = []
        self._logits: list[torch.Tensor] = []

    def run(self) -> Any:
        plan, config = self._plan, self._plan.config
        while self._unfinished and len(self._columns) < plan.new_tokens:
            rows = self._live_rows() if self._sampling else self._all_rows
            result = self._launch(rows)
            self._catch_up()  # The device decodes meanwhile.
            tokens = result if self._sampling else self._choose(result)
            for column in zip(*tokens.tolist(), strict=True):
                if self._unfinished:
                    self._append(dict(zip(rows, column, strict=True)))
        self._catch_up()
        if plan.streamer is not None:
            plan.streamer.end()
        if not config.return_dict_in_generate:
            return self._sequences()
        return GenerateDecoderOnlyOutput(
            sequences=self._sequences(),
            scores=tuple(self._scores) if config.output_scores else None,
            logits=tuple(self._logits) if config.output_logits else None,
        )

    def _live_rows(self) -> list[int]:
        """Without an EOS token, transformers pads no row, and all go on until the last ends."""
        return sorted(self._unfinished) if self._plan.eos else self._all_rows

    def _launch(self, rows: list[int]) -> torch.Tensor:
        """Returns a burst's tokens, or one step's logits if the kernel cannot do the sampling."""
        prompts = [self._plan.prompts[row] for row in rows]
        if self._columns:
            tokens = [self._columns[-1][row] for row in rows]
        else:
            tokens = [int(prompt[-1]) for prompt in prompts]
        pasts = [len(prompt) - 1 + len(self._columns) for prompt in prompts]
        snapshot, past = self._batch.snapshot, max(pasts)
        snapshot.require_positions(past + 1)
        if not self._sampling:
            return self._batch.step(rows, tokens, pasts)
        budget = min(_C.MAX_BURST, self._plan.new_tokens - len(self._columns))
        budget = snapshot.reach(past + budget) - past
        samplings = [self._sampling._replace(budget=budget, seed=self._seeds[x]) for x in rows]
        return self._batch.burst(rows, tokens, pasts, samplings)

    def _choose(self, logits: torch.Tensor) -> torch.Tensor:
        """Picks a token for every row, through transformers' processors."""
        sequences = self._sequences()
        logits = logits.to(sequences.device)
        scores = self._plan.processors(sequences, logits)
        if self._plan.wants_scores:
            self._scores.append(scores)
            self._logits.append(logits)
        if self._plan.config.do_sample:
            return scores.softmax(-1).multinomial(1)
        return scores.argmax(-1, keepdim=True)

    def _append(self, tokens: dict[int, int]) -> None:
        """What a burst holds for a row after its end is never read."""
        column = [self._padding] * len(self._all_rows)
        for row in self._live_rows():
            column[row] = tokens[row]
        self._columns.append(column)
        self._unfinished -= {row for row in self._unfinished if column[row] in self._plan.eos}
        for criterion in self._plan.criteria:
            scores = tuple(self._scores) if self._plan.config.output_scores else None
            is_done = torch.as_tensor(criterion(self._sequences(), scores)).expand(len(column))
            self._unfinished -= set(is_done.nonzero().flatten().tolist())

    def _sequences(self) -> torch.Tensor:
        if new := self._columns[self._joined.shape[1] - self._plan.input_ids.shape[1] :]:
            self._joined = torch.cat([self._joined, self._joined.new_tensor(new).T], 1)
        return self._joined

    def _catch_up(self) -> None:
        """Streams the new tokens, and makes sure that no callback has changed the model."""
        if self._plan.streamer is not None:
            for column in self._columns[self._streamed :]:
                self._plan.streamer.put(torch.tensor(column))
            self._streamed = len(self._columns)
        if self._plan.has_callbacks:
            self._batch.snapshot.require_current()
