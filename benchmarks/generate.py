"""Time `vllm_mpk.compile(model).generate`, beside the kernel alone and beside transformers with
a static cache and torch.compile. It needs no engine."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from harness.cases import OUTPUT_TOKENS, halfway, parser
from harness.tables import show
from results import record

import vllm_mpk
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.timing import median_ms
from vllm_mpk.measure.workload import random_context, random_model
from vllm_mpk.runtime.decoder import Decoder

GREEDY = {"do_sample": False, "eos_token_id": None}


def call_ms(generate: Callable[..., torch.Tensor], tokens: int) -> float:
    started = time.perf_counter()
    generate(max_new_tokens=tokens).cpu()
    return (time.perf_counter() - started) * 1e3


def ms_per_token(generate: Callable[..., torch.Tensor]) -> tuple[float, float]:
    """Time the tokens after the first, and the whole call with its prefill."""
    first, whole = (call_ms(generate, tokens) for tokens in (1, 1 + OUTPUT_TOKENS))
    return (whole - first) / OUTPUT_TOKENS, whole / (1 + OUTPUT_TOKENS)


def kernel_ms(decoder: Decoder, case: Case) -> float:
    """Time the kernel as kernel.py does, at a call's mean context."""
    middle = halfway(case)
    decoder.bind(*random_context(decoder.graph, middle)[:2])
    return median_ms(partial(decoder.step, middle.rows, middle.longest))


def left_padded(case: Case) -> dict[str, Any]:
    mask = torch.arange(case.longest) >= case.longest - torch.tensor(case.contexts)[:, None]
    ids = torch.randint(1000, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.cuda(), "attention_mask": mask.long().cuda()}


def measure(name: str, cases: list[Case], repeats: int) -> None:
    model = random_model(name, "cuda")
    compiled, alone = vllm_mpk.compile(model), Decoder(trace_causal_lm(model))
    rows = []
    for case in cases:
        options = {**left_padded(case), **GREEDY}
        # With a static cache, transformers compiles its decode step, with CUDA graphs.
        static = partial(model.generate, cache_implementation="static", **options)
        arms = static, partial(compiled.generate, **options)
        for arm in arms:
            arm(max_new_tokens=1 + OUTPUT_TOKENS)
        times = np.median([list(map(ms_per_token, arms)) for _ in range(repeats)], 0)
        kernel = kernel_ms(alone, case)
        for span, (stock, ours) in zip(("after the first", "all"), times.T.tolist(), strict=True):
            own = {"stock_ms": stock, "megakernel_ms": ours, "kernel_ms": kernel}
            rows.append({"case": str(case), "span": span, **own})
            print(rows[-1], flush=True)
    show(record("generate", name, rows, {"tasks": compiled.explain().tasks_run}))


def main() -> None:
    args = parser(__doc__, "1x39", repeats=True).parse_args()
    for name in args.models:
        measure(name, args.cases, args.repeats)


if __name__ == "__main__":
    main()
