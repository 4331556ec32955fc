"""Made-up steps, over slots and rows that no request holds yet."""

from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)

from vllm_mpk.engines.sglang.launcher import Launcher


def step_batch(
    runner: Any,
    ids: torch.Tensor,
    pasts: torch.Tensor,
    requests: torch.Tensor,
    slots: torch.Tensor,
) -> Any:
    """Builds a batch from tensors on the host. `ids` and `slots` are [requests, their rows].

    With several rows a request, it verifies a chain of drafts.
    """
    device, queries = runner.device, ids.shape[1]
    lengths = pasts + 1 if queries == 1 else pasts
    batch = ForwardBatch(
        forward_mode=ForwardMode.DECODE if queries == 1 else ForwardMode.TARGET_VERIFY,
        batch_size=len(ids),
        input_ids=ids.flatten().to(device),
        positions=(pasts[:, None] + torch.arange(queries)).flatten().to(device),
        req_pool_indices=requests.to(device),
        out_cache_loc=slots.flatten().to(device),
        seq_lens=lengths.to(device),
        orig_seq_lens=lengths.to(device, torch.int32),
        seq_lens_cpu=lengths,
        seq_lens_sum=int(lengths.sum()),
        global_num_token_non_padded_cpu=ids.numel(),
        spec_algorithm=runner.spec_algorithm,
        capture_hidden_mode=CaptureHiddenMode.NULL,
    )
    if queries > 1:
        if not runner.spec_algorithm.is_standalone():
            batch.capture_hidden_mode = CaptureHiddenMode.FULL
        batch.spec_info = _chain(batch, queries)
    return batch


def _chain(batch: Any, queries: int) -> Any:
    """Only acceptance would read the links between the drafts."""
    from sglang.srt.speculative.eagle_info import EagleVerifyInput

    masks = [
        torch.ones(queries, past + queries, dtype=torch.bool).tril(past).flatten()
        for past in batch.seq_lens_cpu.tolist()
    ]
    return EagleVerifyInput(
        draft_token=batch.input_ids,
        custom_mask=torch.cat(masks).to(batch.input_ids.device),
        positions=batch.positions,
        retrieve_index=None,
        retrieve_next_token=None,
        retrieve_next_sibling=None,
        retrieve_cum_len=None,
        spec_steps=queries - 1,
        topk=1,
        draft_token_num=queries,
        capture_hidden_mode=batch.capture_hidden_mode,
        seq_lens_sum=batch.seq_lens_sum,
        seq_lens_cpu=batch.seq_lens_cpu,
    )


class SyntheticSteps:
    """Page 0 and row 0 are padding. A page's slots are in order: a back end may read the first."""

    def __init__(self, runner: Any, launcher: Launcher) -> None:
        self._runner, self._launcher, self._queries = runner, launcher, launcher.queries
        self._table = runner.req_to_token_pool.req_to_token
        self._page_size = runner.page_size
        self._pages = runner.max_total_num_tokens // runner.page_size
        self._max_requests = min(runner.max_running_requests, launcher.max_rows // self._queries)
        self._max_past = runner.model_config.context_len - self._queries
        self._random = torch.Generator().manual_seed(0)

    def release(self) -> None:
        self._table[1 : 1 + self._max_requests] = 0

    def _tokens(self, *shape: int) -> torch.Tensor:
        return torch.randint(self._runner.model_config.vocab_size, shape, generator=self._random)

    def _slots_of(self, pages: torch.Tensor) -> torch.Tensor:
        return (pages[..., None] * self._page_size + torch.arange(self._page_size)).flatten(-2)

    def _forward(self, *rows: torch.Tensor) -> Any:
        """Takes the arguments of `step_batch`, and returns the runner's output of logits."""
        return self._run(step_batch(self._runner, *rows))

    def _run(self, batch: Any) -> Any:
        runner = self._runner
        runner.runner_ids.own_plan(batch).bind(batch, runner.runner_ids)
        return runner.forward(batch).logits_output
