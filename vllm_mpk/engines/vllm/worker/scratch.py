"""A decode step on stock vLLM, over blocks that no request holds yet."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from vllm_mpk.engines.vllm.versions import release
from vllm_mpk.engines.vllm.worker.memory import received
from vllm_mpk.ops.body import ceil_div


def decode_on_stock(worker: Any, most_rows: int, most_past: int) -> torch.Tensor:
    """Returns the logits, or the sum of what a pipeline stage hands on. The step's inputs stay in
    the runner's buffers, and its KV in the cache.

    The rows share one prompt, each up to a block of its own, so that their lengths differ.
    """
    runner = worker.model_runner
    size, groups = runner.block_tables.block_sizes[0], runner.block_tables.num_kv_cache_groups
    free = (runner.kv_cache_config.num_blocks - 1) // groups  # block 0 is the null block
    rows = min(most_rows, runner.max_num_reqs, runner.max_num_tokens, max(1, free // 2))
    shared = min(ceil_div(most_past, size), (runner.max_model_len - 2) // size, free - rows)
    vocabulary = range(runner.model_config.get_vocab_size())
    tokens = random.Random(0).choices(vocabulary, k=shared * size + rows)

    def request(name: str, prompt: list[int], computed: int, blocks: list[int]) -> Any:
        return NewRequestData(
            req_id=f"_mpk_{name}",
            prompt_token_ids=prompt,
            prefill_token_ids=prompt,
            mm_features=[],
            sampling_params=SamplingParams(max_tokens=1, temperature=0, seed=0),
            pooling_params=None,
            block_ids=tuple([1 + group * free + x for x in blocks] for group in range(groups)),
            num_computed_tokens=computed,
            lora_request=None,
        )

    with _without_connector(runner):
        for start in range(0, shared * size, runner.max_num_tokens):
            prompt = tokens[: min(start + runner.max_num_tokens, shared * size)]
            _run(worker, [request("prompt", prompt, start, list(range(shared)))])
        decoding = []
        for row in range(rows):
            whole = shared - shared * row // rows
            prompt = [*tokens[: whole * size], tokens[shared * size + row]]
            decoding.append(request(str(row), prompt, whole * size, [*range(whole), shared + row]))
        recording = _recording_logits if runner.is_last_pp_rank else _recording_sent
        with _keeping_received(runner, rows), recording(runner) as recorded:
            _run(worker, decoding)
    return recorded[0][:rows]


def _run(worker: Any, requests: list[Any]) -> None:
    step, end = SchedulerOutput.make_empty(), SchedulerOutput.make_empty()
    step.scheduled_new_reqs = requests
    step.num_scheduled_tokens = {
        x.req_id: len(x.prompt_token_ids) - x.num_computed_tokens for x in requests
    }
    step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
    step.num_common_prefix_blocks = [0] * len(requests[0].block_ids)
    end.finished_req_ids = set(step.num_scheduled_tokens)
    worker.execute_model(step)
    output = worker.sample_tokens(None)
    if worker.model_runner.is_last_pp_rank:
        output.get_output()  # a later step reuses its staging buffers
    worker.execute_model(end)


@contextmanager
def _without_connector(runner: Any) -> Iterator[None]:
    runner.kv_connector.set_disabled(True)
    try:
        yield
    finally:
        runner.kv_connector.set_disabled(False)


@contextmanager
def _recording_logits(runner: Any) -> Iterator[list[torch.Tensor]]:
    owner, name = release().logits_method(runner)
    stock, recorded = getattr(owner, name), []

    def record(hidden: torch.Tensor) -> torch.Tensor:
        recorded.append((logits := stock(hidden)).clone())
        return logits

    with patch.object(owner, name, record):
        yield recorded


@contextmanager
def _recording_sent(runner: Any) -> Iterator[list[torch.Tensor]]:
    stock, recorded = runner.execute_model, []

    def record(*args: Any) -> Any:
        if sent := getattr(output := stock(*args), "tensors", None):
            recorded.append(torch.stack(list(sent.values())).sum(0))
        return output

    with patch.object(runner, "execute_model", record):
        yield recorded


@contextmanager
def _keeping_received(runner: Any, rows: int) -> Iterator[None]:
    """Stock's first norm overwrites what the previous stage sent, so that is put back."""
    stock, kept = runner.execute_model, {}

    def keep(step: Any, sent: Any = None) -> Any:
        if sent is not None:
            kept.update({name: sent.tensors[name][:rows].clone() for name in received(runner)})
        return stock(step, sent)

    with patch.object(runner, "execute_model", keep):
        yield
    with torch.inference_mode():
        for name, tensor in kept.items():
            received(runner)[name][:rows] = tensor
