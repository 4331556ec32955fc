"""Traces a module's decode step with fake tensors, and reads the trace by the rules."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn
from torch.multiprocessing.reductions import StorageWeakRef

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.recording import record
from vllm_mpk.frontend.rules import apply_rules
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.graph import Columns, Graph, Rank, Weight
from vllm_mpk.ir.values import TOKENS, Elements, Matrix, StepInput
from vllm_mpk.ops.elementwise import materialize
from vllm_mpk.ops.registry import Rule

# It maps token ids and positions to the step's results: "hidden", and "logits" or "residual".
# Any other becomes a named result.
Forward = Callable[[torch.Tensor, torch.Tensor], dict[str, torch.Tensor]]


def trace(model: nn.Module, forward: Forward, rules: Mapping[str, Rule], rank: Rank) -> Graph:
    """`rules` cover the engine's own operators. Nothing is run or copied."""
    names: list[str] = []

    def flat(ids: torch.Tensor, positions: torch.Tensor) -> list[torch.Tensor]:
        names[:] = results = forward(ids, positions)
        return list(results.values())

    weights, traced = _record(model, flat)
    inputs = [
        *(_symbol(name, tensor) for name, tensor in weights.items()),
        Elements.of(StepInput.TOKEN_IDS, [TOKENS]),
        Elements.of(StepInput.POSITIONS, [TOKENS]),
    ]
    weights = {name: torch.atleast_1d(tensor) for name, tensor in weights.items()}
    builder = Builder(weights, rank, materialize)
    values = _interpret(traced, inputs, builder, rules)
    results = {name: builder.token_major(x).columns for name, x in zip(names, values, strict=True)}
    absent = Columns(results["hidden"].node, 0, 0)
    hidden, logits, residual = (results.pop(x, absent) for x in ("hidden", "logits", "residual"))
    sample = traced.output_node().all_input_nodes[0].meta["val"]
    step = Graph(
        builder.nodes, hidden, logits, residual, weights, sample.dtype, sample.device, rank
    )
    return replace(step, named=results, max_queries=builder.drafts + 1, drafts=builder.drafts)


def _record(
    model: nn.Module, forward: Callable[..., Any]
) -> tuple[dict[str, torch.Tensor], fx.Graph]:
    own = {
        f"{prefix}.{name}".lstrip("."): tensor
        for prefix, module in model.named_modules()
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None
    }
    weights = {name: tensor.detach().as_subclass(torch.Tensor) for name, tensor in own.items()}
    ids = torch.zeros(TOKENS, dtype=torch.int32, device=next(model.parameters()).device)
    try:
        return weights, record(forward, own, [ids, ids.long()])
    except UnsupportedError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise UnsupportedError(f"{type(model).__name__} cannot be traced ({cause})") from error


def _symbol(name: str, tensor: torch.Tensor) -> Elements | Matrix:
    if tensor.dim() > 1:
        return Matrix(Weight(name, 0, len(tensor)))
    weight = Weight(name, 0, tensor.numel())
    return Elements.at(weight, torch.arange(weight.size).view(tensor.shape))


def _captured(builder: Builder, node: fx.Node) -> Any:
    """A tensor from outside the model, such as one that a hook closes over, is read as a weight."""
    tensor = node.meta["constant"]
    if any(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users):
        return tensor  # It is a literal, whose rule takes its value.
    name = f"a tensor from outside the model ({node.name})"
    builder.weights[name] = torch.atleast_1d(tensor.detach().as_subclass(torch.Tensor))
    return _symbol(name, tensor)


def _interpret(
    traced: fx.Graph, inputs: list[Any], builder: Builder, rules: Mapping[str, Rule]
) -> Any:
    placeholders = traced.find_nodes(op="placeholder")
    values = dict(zip(placeholders, inputs, strict=True))
    shared_updates = _updates_of_shared_tensors(traced)
    last_users = {x: node for node in traced.nodes for x in node.all_input_nodes}
    for node in traced.nodes:
        if node.op == "get_attr":
            values[node] = _captured(builder, node)
        elif node.op == "call_function":
            if node in shared_updates:
                raise UnsupportedError(
                    f"unknown operator: {node.target} of a tensor that is shared"
                )
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.target is operator.getitem:
                values[node] = args[0][args[1]]
            else:
                values[node] = apply_rules(builder, node.target, args, kwargs, rules)
            # A value holds an index for each element, so keeping all would cost megabytes a layer.
            for used in node.all_input_nodes:
                if last_users[used] is node:
                    del values[used]
    return fx.map_arg(traced.output_node().args[0], values.__getitem__)


def _is_in_place(target: Any) -> bool:
    return str(getattr(target, "overloadpacket", "")).endswith("_")


def _updates_of_shared_tensors(graph: fx.Graph) -> set[fx.Node]:
    """An in-place update is read as a copy, which is wrong if an earlier view is used again."""
    order = {node: nth for nth, node in enumerate(graph.nodes)}
    last_uses: dict[StorageWeakRef, int] = {}  # The views made so far are used until then.
    updates = set()
    for node, nth in order.items():
        value = node.meta.get("val")
        if not (torch.is_tensor(value) and value.layout == torch.strided):
            continue
        storage = StorageWeakRef(value.untyped_storage())
        last_use = last_uses.get(storage, nth)
        if last_use > nth and _is_in_place(node.target):
            updates.add(node)
        uses = [len(order)] if node.op != "call_function" else [order[x] for x in node.users]
        last_uses[storage] = max([last_use, *uses])
    return updates
