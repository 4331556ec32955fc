"""Decodes a prefilled batch to its end, as transformers' own loop would."""

from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from vllm_mpk import _C
from vllm_mpk.engines.pytorch.arguments import Plan
from vllm_mpk.engines.pytorch.cache import RowCache
from vllm_mpk.runtime.decoder import Decoder


class Loop:
    def __init__(self, decoder: Decoder, cache: RowCache, plan: Plan, streamer: Any) -> None:
        self._decoder, self._cache, self._plan, self._streamer = decoder, cache, plan, streamer
        self._all_rows = list(range(len(plan.prompts)))
        self._unfinished = set(self._all_rows)
        self._columns: list[list[int]] = []  # each has a new token for every row
        self._joined = plan.input_ids.long()  # the prompts, and the columns asked for so far
        self._streamed = 0
        self._padding = int(plan.config._pad_token_tensor) if plan.eos else 0
        self._sampling = plan.sampling(decoder.graph.logits.size)
        self._seeds = [0] * len(plan.prompts)
        if self._sampling and self._sampling.temperature:
            self._seeds = torch.randint(2**62, (len(plan.prompts),)).tolist()
        self._scores: list[torch.Tensor] = []
        self._logits: list[torch.Tensor] = []

    def run(self) -> Any:
        plan, config = self._plan, self._plan.config
        while self._unfinished and len(self._columns) < plan.new_tokens:
            rows = self._live_rows() if self._sampling else self._all_rows
            launch = self._burst if self._sampling else self._step
            tokens = launch(rows, self._stage(rows))
            self._stream()  # while the device decodes
            for column in zip(*tokens.tolist(), strict=True):
                if self._unfinished:
                    self._append(dict(zip(rows, column, strict=True)))
        self._stream()
        if self._streamer is not None:
            self._streamer.end()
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

    def _stage(self, rows: list[int]) -> int:
        """Returns the longest row's length."""
        prompts = [self._plan.prompts[row] for row in rows]
        if self._columns:
            tokens = [self._columns[-1][row] for row in rows]
        else:
            tokens = [int(prompt[-1]) for prompt in prompts]
        pasts = [len(prompt) - 1 + len(self._columns) for prompt in prompts]
        self._cache.stage(rows, tokens, pasts)
        return max(pasts) + 1

    def _burst(self, rows: list[int], longest: int) -> torch.Tensor:
        assert self._sampling is not None
        budget = min(_C.MAX_BURST, self._plan.new_tokens - len(self._columns))
        samplings = [self._sampling._replace(budget=budget, seed=self._seeds[x]) for x in rows]
        return self._decoder.burst(samplings, longest).tokens

    def _step(self, rows: list[int], longest: int) -> torch.Tensor:
        """One token, through transformers' processors. They expect every row."""
        sequences = self._sequences()
        logits = self._decoder.step(len(rows), longest).logits
        logits = logits.to(sequences.device, torch.float32, copy=True)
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

    def _stream(self) -> None:
        if self._streamer is not None:
            for column in self._columns[self._streamed :]:
                self._streamer.put(torch.tensor(column))
            self._streamed = len(self._columns)
