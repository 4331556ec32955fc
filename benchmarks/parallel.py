"""Time tensor parallelism through vLLM on a node of several GPUs, beside stock with NCCL.

Stock also runs with its defaults, which prefer other all-reduces. One engine runs at a time.
"""

import statistics
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from typing import Any

from harness.cases import OUTPUT_TOKENS, WARM_UP_TOKENS, parser
from harness.remote import Remote
from transformers import AutoConfig

import vllm_mpk

GREEDY = {"temperature": 0}
ONLY_NCCL = {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
UNFUSED = {"pass_config": {"fuse_allreduce_rms": False}}
ARMS: dict[str, tuple[dict[str, str], dict[str, Any]]] = {
    "Stock with NCCL": (
        ONLY_NCCL,
        {"disable_custom_all_reduce": True, "compilation_config": UNFUSED},
    ),
    "Default stock": ({}, {}),
    "Megakernel": ({}, vllm_mpk.engine_args(force=True)),
}


def time_arm(name: str, model: str, args: Namespace) -> list[float]:
    environment, options = ARMS[name]
    sizes = {"tensor_parallel_size": args.ranks, "max_model_len": args.max_model_len}
    if is_mixture := hasattr(AutoConfig.from_pretrained(model), "num_experts_per_tok"):
        sizes["worker_extension_cls"] = "harness.routers.EvenRouting"
    with closing(Remote(environment, model, options | sizes, None)) as arm:
        if is_mixture:
            print(f"MoE back end {arm('call_worker', 'spread_routing')}")
        medians = []
        for case in args.cases:
            lengths = [WARM_UP_TOKENS] + [OUTPUT_TOKENS] * args.repeats
            _, *times = (arm("ms_per_token", case, GREEDY, tokens) for tokens in lengths)
            medians.append(statistics.median(times))
        print(f"{name}, on {args.ranks} of {arm('setup')}", flush=True)
        if name == "Megakernel":
            print(f"mpk_status: {arm('status')}", flush=True)
    return medians


def main() -> None:
    options = parser(__doc__, "1x39 8x39")
    options.add_argument("-tp", dest="ranks", type=int, required=True, help="GPUs")
    options.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    options.add_argument("--max-model-len", type=int, default=8192, help="default: %(default)s")
    args = options.parse_args()
    for model in args.models:
        arms = [time_arm(name, model, args) for name in ARMS]
        print(f"\n{Path(model).name}; ms per token over {OUTPUT_TOKENS} tokens")
        print(f"| Batch x prompt | {' | '.join(ARMS)} |\n{'|---' * (1 + len(ARMS))}|")
        for case, *times in zip(args.cases, *arms, strict=True):
            print(f"| {case} | {' | '.join(f'{ms:.3f}' for ms in times)} |", flush=True)


if __name__ == "__main__":
    main()
