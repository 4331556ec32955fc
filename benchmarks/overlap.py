"""Trace ranks side by side on one GPU, and count the pieces of each all-reduce that were summed
before their projection had ended."""

from pathlib import Path

import numpy as np
from harness.cases import parser
from harness.side_by_side import SideBySide, share_the_gpu
from numpy.typing import NDArray

from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.timeline import Timeline
from vllm_mpk.measure.workload import random_context, random_model
from vllm_mpk.runtime.cuda import CudaExecutor
from vllm_mpk.runtime.decoder import Decoder

LAYERS = 2


def report(ranks: SideBySide, case: Case) -> None:
    def trace(decoder: Decoder) -> NDArray[np.void]:
        executor = decoder.executor(case.rows, case.longest)
        assert isinstance(executor, CudaExecutor)
        return executor.trace(case.rows)

    traces = ranks.together(trace)
    program = ranks.decoders[0].executor(case.rows, case.longest).program
    names, ops = Timeline.of(program, traces[0]).operators, program.sections.tasks["op"]
    ends = np.stack([spans["end_ns"].max(1) for spans in traces])  # ranks are placed alike
    for name in ("o_proj", "down_proj"):
        op = ops[names == name].max()  # the last layer's; its AllReduce follows it
        assert set(names[ops == op + 1]) == {"all_reduce"}
        leads = (int(ends[:, ops == op].max()) - ends[:, ops == op + 1].astype(np.int64)) / 1e3
        early = f"{(leads > 0).sum()} of {leads.size}"
        cells = f"{name} | {early} | {leads.max():.1f} | {-leads.min():.1f}"
        print(f"| {len(traces)} | {case} | {cells} |", flush=True)


def main() -> None:
    options = parser(__doc__, "1x295")
    options.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8])
    args = options.parse_args()
    share_the_gpu()
    for name in args.models:
        model = random_model(name, "cuda", num_hidden_layers=LAYERS)
        print(f"\n{Path(name).name}; us from the end of the projection's last tile on any rank")
        print("| Ranks | Batch x context | Projection | Before it | Earliest | Latest, after |")
        print("|---" * 6 + "|")
        for count in args.ranks:
            ranks = SideBySide(model, count)
            for case in args.cases:
                ranks.bind(*random_context(trace_causal_lm(model), case)[:2])
                report(ranks, case)


if __name__ == "__main__":
    main()
