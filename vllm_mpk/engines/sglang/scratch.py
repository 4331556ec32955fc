"""Decode steps on stock SGLang, over slots and rows that no request holds yet."""

from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)

from vllm_mpk.engines.sglang.memory import stage
from vllm_mpk.runtime.executor import StepInputs


def decode_batch(
    runner: Any, ids: torch.Tensor, pasts: torch.Tensor, requests: torch.Tensor, slots: torch.Tensor
) -> Any:
    """From tensors on the host, with an entry for each row."""
    lengths = pasts + 1
    return ForwardBatch(
        forward_mode=ForwardMode.DECODE,
        batch_size=len(ids),
        input_ids=ids.to(runner.device),
        positions=pasts.to(runner.device),
        req_pool_indices=requests.to(runner.device),
        out_cache_loc=slots.to(runner.device),
        seq_lens=lengths.to(runner.device),
        orig_seq_lens=lengths.to(runner.device, torch.int32),
        seq_lens_cpu=lengths,
        seq_lens_sum=int(lengths.sum()),
        global_num_token_non_padded_cpu=len(ids),
        spec_algorithm=runner.spec_algorithm,
        capture_hidden_mode=CaptureHiddenMode.NULL,
    )


@torch.no_grad()
def decode_on_stock(
    runner: Any, inputs: StepInputs, most_rows: int, most_past: int
) -> torch.Tensor:
    """Returns the logits. The step is left in `inputs`, and its KV in the pool.

    The rows share one prompt in scattered slots, each up to a length of its own.
    """
    table, free = runner.req_to_token_pool.req_to_token, runner.max_total_num_tokens
    rows = min(most_rows, runner.max_running_requests, max(1, free // 2))
    shared = min(most_past, runner.model_config.context_len - 1, free - rows)
    seeded = torch.Generator().manual_seed(0)
    tokens = torch.randint(runner.model_config.vocab_size, (shared + rows,), generator=seeded)
    slots = 1 + torch.randperm(shared + rows, generator=seeded)  # slot 0 and row 0 are for padding
    requests = 1 + torch.arange(rows)
    table[1 : 1 + rows, :shared] = slots[:shared].to(table)
    # A layer stores every row's KV before any row attends, so a step can take a run of the prompt.
    for run in torch.arange(shared).split(rows):
        _run(runner, decode_batch(runner, tokens[run], run, requests[: len(run)], slots[run]))
    pasts = shared - shared * torch.arange(rows) // rows
    batch = decode_batch(runner, tokens[shared:], pasts, requests, slots[shared:])
    table[batch.req_pool_indices, batch.positions] = batch.out_cache_loc.to(table)
    stage(inputs, batch, table)
    logits = _run(runner, batch)
    table[1 : 1 + rows, : shared + 1] = 0
    return logits.to(runner.dtype)


def _run(runner: Any, batch: Any) -> torch.Tensor:
    runner.runner_ids.own_plan(batch).bind(batch, runner.runner_ids)
    with patch.object(runner, "decode_cuda_graph_runner", None):  # its graphs expect a scheduler
        return runner.forward(batch).logits_output.next_token_logits
