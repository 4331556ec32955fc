"""Gated attention multiplies its output by the sigmoid of a gate, which `Attention` folds in.

This is for a gate that is interleaved with the queries. Any other is plain elementwise arithmetic.
"""

from dataclasses import replace

from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Node
from vllm_mpk.ir.values import Apply, Elements, Runs, commuted, locate, locate_runs
from vllm_mpk.ops.attention import Attend, Attention
from vllm_mpk.ops.body import Operator
from vllm_mpk.ops.registry import Context, lower, lowering, pattern


class GatedAttention(Node):
    attend: Attend
    gate: Runs  # It has a run for each head.


@pattern()
def _gated_attention(builder: Builder, expression: Apply) -> Elements | None:
    for other, share in commuted("mul", expression):
        if not (isinstance(share, Apply) and share.function == "sigmoid" and (x := locate(other))):
            continue
        if isinstance(node := x.columns.node, Attend) and x.columns.is_whole and x.is_token_major:
            gate = locate_runs(share.args[0], node.attention.heads)
            if gate and gate.pitch > gate.size == node.head_size:
                return builder.add_like(x, GatedAttention(node.width, node, gate))
    return None


@lowering(GatedAttention)
def _lower(node: GatedAttention, context: Context) -> Operator:
    plain = lower(node.attend, context)
    assert isinstance(plain.body, Attention)
    operands = {**plain.operands, "gate": node.gate.columns, "output": node.whole}
    return Operator(replace(plain.body, gate_pitch=node.gate.pitch), operands)
