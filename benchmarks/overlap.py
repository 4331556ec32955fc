"""Trace ranks side by side on one GPU, and count the pieces of each all-reduce that were summed
before their projection had ended."""

from collections.abc import Iterator

import numpy as np
from harness.cases import parser
from harness.side_by_side import SideBySide, share_the_gpu
from harness.tables import show
from numpy.typing import NDArray
from results import Row, record

from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.timeline import Timeline
from vllm_mpk.measure.workload import random_context, random_model
from vllm_mpk.runtime.cuda import CudaExecutor
from vllm_mpk.runtime.decoder import Decoder

LAYERS = 2


def early_pieces(ranks: SideBySide, case: Case) -> Iterator[Row]:
    def trace(decoder: Decoder) -> NDArray[np.void]:
        executor = decoder.executor(case.rows, case.longest)
        assert isinstance(executor, CudaExecutor)
        return executor.trace(case.rows)

    traces = ranks.together(trace)
    program = ranks.decoders[0].executor(case.rows, case.longest).program
    names, ops = Timeline.of(program, traces[0]).operators, program.sections.tasks["op"]
    ends = np.stack([spans["end_ns"].max(1) for spans in traces])  # All ranks are placed alike.
    for name in ("o_proj", "down_proj"):
        op = ops[names == name].max()  # This is the last layer's. Its all-reduce follows it.
        assert set(names[ops == op + 1]) == {"all_reduce"}
        leads = (int(ends[:, ops == op].max()) - ends[:, ops == op + 1].astype(np.int64)) / 1e3
        yield {
            "ranks": len(traces),
            "case": str(case),
            "projection": name,
            "pieces": leads.size,
            "early_pieces": int((leads > 0).sum()),
            "earliest_us": float(leads.max()),
            "latest_us": float(-leads.min()),
        }


def main() -> None:
    options = parser(__doc__, "1x295")
    options.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8])
    args = options.parse_args()
    share_the_gpu()
    for name in args.models:
        model = random_model(name, "cuda", num_hidden_layers=LAYERS)
        rows: list[Row] = []
        for count in args.ranks:
            ranks = SideBySide(model, count)
            for case in args.cases:
                ranks.bind(*random_context(trace_causal_lm(model), case)[:2])
                rows += early_pieces(ranks, case)
        show(record("overlap", name, rows, {"traced pieces": sum(row["pieces"] for row in rows)}))


if __name__ == "__main__":
    main()
