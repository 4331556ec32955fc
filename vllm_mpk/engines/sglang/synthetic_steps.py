"""Runs made-up decode steps on stock SGLang, over slots and rows that no request holds yet."""

from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)

from vllm_mpk.engines.sglang.memory import stage
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.executor import StepInputs
from vllm_mpk.runtime.startup_check import CheckBatch, Results


def decode_batch(
    runner: Any, ids: torch.Tensor, pasts: torch.Tensor, requests: torch.Tensor, slots: torch.Tensor
) -> Any:
    """Builds a batch from tensors on the host, which have an entry for each row."""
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
def decode_on_stock(runner: Any, inputs: StepInputs, decoder: Decoder) -> Results:
    """Returns the logits. The step is left in `inputs`, and its KV in the pool.

    The rows share one prompt in scattered pages, each up to a page of its own. A page's slots are
    in order, since a back end may read only its first.
    """
    table, size = runner.req_to_token_pool.req_to_token, runner.page_size
    free, config = runner.max_total_num_tokens // size, runner.model_config
    max_rows, max_past = runner.max_running_requests, config.context_len - 1
    rows, shared = plan = CheckBatch.plan(decoder, max_rows, max_past, size, free)
    seeded, length = torch.Generator().manual_seed(0), shared * size
    tokens = torch.randint(config.vocab_size, (length + rows,), generator=seeded)
    pages = 1 + torch.randperm(shared + rows, generator=seeded)  # Page 0 and row 0 are padding.
    slots = (pages[:shared, None] * size + torch.arange(size)).flatten()
    requests = 1 + torch.arange(rows)
    table[1 : 1 + rows, :length] = slots.to(table)
    # A layer stores every row's KV before any row attends, so a step can take a run of the prompt.
    for start in range(0, length, rows):
        run = torch.arange(start, min(start + rows, length))
        _run(runner, decode_batch(runner, tokens[run], run, requests[: len(run)], slots[run]))
    pasts = torch.tensor(plan.past_blocks) * size
    batch = decode_batch(runner, tokens[length:], pasts, requests, pages[shared:] * size)
    table[batch.req_pool_indices, batch.positions] = batch.out_cache_loc.to(table)
    stage(inputs, batch, table)
    logits = _run(runner, batch)
    table[1 : 1 + rows, : length + 1] = 0
    return {"logits": logits.to(runner.dtype)}


def _run(runner: Any, batch: Any) -> torch.Tensor:
    runner.runner_ids.own_plan(batch).bind(batch, runner.runner_ids)
    with TracePatches() as patches:
        # SGLang's CUDA graphs expect a scheduler.
        patches.replace_attribute(runner, "decode_cuda_graph_runner", None)
        return runner.forward(batch).logits_output.next_token_logits
