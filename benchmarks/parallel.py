"""Time tensor parallelism through vLLM on a node of several GPUs, beside stock with NCCL.

Stock also runs with its defaults, which prefer other all-reduces. One engine runs at a time.
"""

from argparse import Namespace
from contextlib import closing
from typing import Any

from harness.cases import parser
from harness.remote import Remote, median_ms_per_token
from harness.tables import show
from results import Row, counters_of, record
from transformers import AutoConfig

import vllm_mpk

ONLY_NCCL = {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
UNFUSED = {"pass_config": {"fuse_allreduce_rms": False}}
# Each column of the results has its engine's environment and options.
ARMS: dict[str, tuple[dict[str, str], dict[str, Any]]] = {
    "nccl_ms": (ONLY_NCCL, {"disable_custom_all_reduce": True, "compilation_config": UNFUSED}),
    "stock_ms": ({}, {}),
    "megakernel_ms": ({}, vllm_mpk.engine_args(force=True)),
}


def measure(model: str, args: Namespace) -> None:
    shared = {"tensor_parallel_size": args.ranks, "max_model_len": args.max_model_len}
    has_experts = hasattr(AutoConfig.from_pretrained(model), "num_experts_per_tok")
    rows: list[Row] = [{"ranks": args.ranks, "case": str(case)} for case in args.cases]
    for column, (environment, options) in ARMS.items():
        with closing(Remote(environment).start(model, options | shared)) as arm:
            if has_experts:
                arm("call_worker", "sharpen_attention")
            for case, row in zip(args.cases, rows, strict=True):
                (row[column],) = median_ms_per_token([arm], case, "greedy", args.repeats)
                print(row, flush=True)
            if column == "megakernel_ms":
                counters = counters_of(arm("status"))
    show(record("parallel", model, rows, counters, variant=f"tp={args.ranks}"))


def main() -> None:
    options = parser(__doc__, "1x39 8x39", repeats=True)
    options.add_argument("-tp", dest="ranks", type=int, required=True, help="GPUs")
    options.add_argument("--max-model-len", type=int, default=8192, help="default: %(default)s")
    args = options.parse_args()
    for model in args.models:
        measure(model, args)


if __name__ == "__main__":
    main()
