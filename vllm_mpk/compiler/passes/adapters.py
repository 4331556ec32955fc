"""Gives each projection that has LoRA slots a shrink beside it, and the expand in its epilogue.

A fused projection, such as QKV, has another adapter for each slice of its outputs. It becomes one
operator a slice, and those write the columns of the same node.
"""

from collections.abc import Iterator
from dataclasses import fields, replace

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import AdaptedSlice, Columns, Graph, Weight
from vllm_mpk.ops.body import RESIDUAL_OPERANDS, Operand, Operator, ceil_div
from vllm_mpk.ops.linear import Linear
from vllm_mpk.ops.lora import A_OPERANDS, AdaptedLinear, Shrink, Shrunk
from vllm_mpk.targets.target import Target

# A shrink's SMs are set before the batch is known. They are enough for this many adapters to take
# half of the time that there is, but they are never more than a quarter of all.
PLANNED_ADAPTERS = 4


def apply_adapters(
    operators: list[Operator], graph: Graph, sms: int, target: Target
) -> list[Operator]:
    block_rows = sms * target.block_n
    return [piece for x in operators for piece in _adapted(x, graph, block_rows)]


def _adapted(operator: Operator, graph: Graph, block_rows: int) -> Iterator[Operator]:
    body = operator.body
    slices = [
        list(_slices_of(weight, body, graph))
        for name in ("weight", "up_weight")
        if isinstance(body, Linear) and isinstance(weight := operator.operands.get(name), Weight)
    ]
    if not any(slices):
        yield operator
        return
    assert isinstance(body, Linear)
    if body.gated and (set(map(len, slices)) != {1} or "bias" in operator.operands):
        name = next(filter(None, slices))[0].b.name.rpartition(":")[0]
        raise UnsupportedError(f"{name} is gated, and has a bias or adapters on only part of it")
    matrices = [x.a for own in slices for x in own]
    yield (shrink := _shrink(operator, matrices, graph, block_rows))

    assert isinstance(shrink.body, Shrink)
    shrunk, rank = shrink.columns("output"), shrink.body.rank
    settings = {x.name: getattr(body, x.name) for x in fields(body) if x.name != "outputs"}
    for index, (start, _, b) in enumerate(slices[0]):
        yield AdaptedLinear(**settings, outputs=b.size, rank=rank).on(
            **_cut(operator, range(start, start + b.size)),
            shrunk=replace(shrunk, start=index * rank, size=rank * len(slices)),
            b=b,
            up_b=slices[1][0].b if body.gated else None,
        )


def _slices_of(weight: Weight, body: Linear, graph: Graph) -> Iterator[AdaptedSlice]:
    """Yields the slices within an operator's part of a matrix. They count from its first output."""
    first = weight.start * body.format.granule
    for start, a, b in graph.adapters.get(weight.name, ()):
        begin, end = max(start, first), min(start + b.size, first + body.outputs)
        if begin >= end:
            continue
        if not body.format.can_start_at(begin):
            raise UnsupportedError(
                f"{weight.name} has an adapter from output {begin} on, inside a block of its format"
            )
        yield AdaptedSlice(begin - first, a, b.rows(begin - start, end - begin))


def _shrink(operator: Operator, matrices: list[Weight], graph: Graph, block_rows: int) -> Operator:
    body = operator.body
    assert isinstance(body, Linear)
    slots, rank, _ = graph.weights[matrices[0].name].shape
    # The projection needs the result as soon as it ends the first of its tiles' n-blocks.
    n_blocks = ceil_div(body.outputs * (1 + body.gated), block_rows)
    planned = min(slots, PLANNED_ADAPTERS) * len(matrices) * rank * body.k * graph.dtype.itemsize
    cost = min(2 * n_blocks * planned, body.cost() // 3)
    return Shrink(body.k, rank, len(matrices), slots, cost, body.norm_offset, body.epsilon).on(
        input=operator.operands["input"],
        norm=operator.operands.get("norm"),
        output=Shrunk(len(matrices) * rank).whole,
        **dict(zip(A_OPERANDS, matrices, strict=False)),
    )


def _cut(operator: Operator, outputs: range) -> dict[str, Operand]:
    """Returns the operands that make only these of a projection's outputs."""
    assert isinstance(operator.body, Linear)
    ranges = dict.fromkeys(("bias", "output", *RESIDUAL_OPERANDS), outputs)
    ranges |= operator.body.format.rows(outputs)
    operands = dict(operator.operands)
    for name in ranges.keys() & operands.keys():
        whole, part = operands[name], ranges[name]
        assert isinstance(whole, Columns | Weight)
        operands[name] = replace(whole, start=whole.start + part.start, size=len(part))
    return operands
