"""Mixtures of experts. The experts are opaque to a trace, and router.py traces their router."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import torch
from torch.nn.functional import linear

from vllm_mpk.errors import UnsupportedError, refuse_used
from vllm_mpk.ir.builder import Builder
from vllm_mpk.ir.formats import PLAIN
from vllm_mpk.ir.graph import Columns, MixtureShape, Node, Weight
from vllm_mpk.ir.specs import GateOrder, MoESpec, SwiGlu
from vllm_mpk.ir.values import TOKENS, Elements, matrix
from vllm_mpk.ops.biased_routing import mask_unchosen
from vllm_mpk.ops.body import (
    RESIDUAL_OPERANDS,
    Operator,
    Regions,
    Row,
    Tensors,
    Tile,
    ceil_div,
    cut,
    residual_regions,
    store_with_residual,
)
from vllm_mpk.ops.elementwise import SigmoidGate, peel_scale
from vllm_mpk.ops.gemm import PREFIXES, Gemm
from vllm_mpk.ops.norm import norm_fields, peel_norm, rms_norm
from vllm_mpk.ops.registry import Context, Stage, lowering, residual_lowering, rule
from vllm_mpk.ops.router import Choice, Router, choices_by_expert, router_part, token_rows
from vllm_mpk.targets.target import BLOCK_K, Target

MAX_EXPERTS, MAX_TOP_K = 512, 12  # The dispatcher's registers hold no more.
_BIASES = ("bias", "up_bias")


class GatedExperts(Node):
    """Each chosen expert's gated projection of the input, best expert first."""

    input: Columns
    logits: Columns
    router: Router
    gate: Weight
    up: Weight
    swiglu: SwiGlu
    gate_bias: Weight | None
    up_bias: Weight | None
    factors: Weight | None  # Each expert has one, for its weight in the mixture.

    @property
    def inner(self) -> int:
        return self.width // self.router.top_k


class Mixture(Node):
    """The weighted sum of the chosen experts' down projections."""

    gated: GatedExperts
    weight: Weight
    bias: Weight | None

    @property
    def mixture(self) -> MixtureShape:
        router, formats = self.gated.router, (self.gated.gate.format, self.weight.format)
        return MixtureShape(router.experts, router.top_k, self.width, self.gated.inner, *formats)


def run_length(rows: int) -> int:
    """Experts' weights are viewed as [experts, runs, rows in a run, columns].

    That makes the order of an engine's gates and ups a matter of strides, which are bound late.
    """
    return math.gcd(rows, 32)


# An engine's adapter calls the next three functions in place of its own kernels.


def require_supported(spec: MoESpec) -> None:
    """This is the one list of the forms of experts that are refused, for every engine."""
    is_biased = spec.score_bias is not None
    features = {
        f"{spec.scoring} scores": spec.scoring not in ("softmax", "sigmoid"),
        "groups of experts without a bias on its scores": spec.groups > 1 and not is_biased,
        "its own routing function": spec.has_custom_routing,
        f"a bias on its {spec.scoring} scores": is_biased and spec.scoring != "sigmoid",
        "a factor on its scores without a bias": spec.score_factor != 1 and not is_biased,
        "a shared expert among the routed ones": spec.routes_shared_expert,
        "scores on the experts' inputs": spec.weighs_inputs,
        "no gate": not spec.is_gated,
        "a modified SwiGLU": spec.has_modified_gate,
        f"the activation {spec.activation}": spec.activation != "silu",
        "a norm after each expert": spec.has_output_norm,
    }
    refuse_used(spec.name, {**features, **spec.engine_options})


def choose_experts(logits: torch.Tensor, spec: MoESpec) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the weights and the ids of each token's experts."""
    require_supported(spec)
    if spec.score_bias is not None:
        logits = mask_unchosen(logits, spec.score_bias, spec.top_k, spec.groups, spec.top_groups)
    scores = logits.float().sigmoid() if spec.scoring == "sigmoid" else logits.float().softmax(-1)
    weights, ids = scores.topk(spec.top_k)
    if spec.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights if spec.expert_factors is None else weights * spec.expert_factors[ids], ids


def run_experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    spec: MoESpec,
    biases: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """Returns the weighted sum of the chosen experts' outputs.

    Both matrices have a bias, as [experts, outputs], or neither has.
    """
    require_supported(spec)
    forms = list(map(float, spec.swiglu)), spec.is_transposed, *spec.gate_order
    return _opaque(x, ids, weights, gate_up, down, list(biases), *forms)


@torch.library.custom_op("vllm_mpk::experts", mutates_args=())
def _opaque(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    biases: list[torch.Tensor],
    swiglu: list[float],
    is_transposed: bool,
    up_first: bool,
    block: int,
) -> torch.Tensor:
    """It runs only for stock steps on a CPU, where vLLM's wheel has no kernel of its own."""
    if is_transposed:
        gate_up, down = gate_up.mT, down.mT
    result = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        rows, places = torch.where(ids == expert)
        first_bias, last_bias = [bias[expert] for bias in biases] or (None, None)
        both = linear(x[rows], gate_up[expert], first_bias)
        gate, up = (half.flatten(1) for half in GateOrder(up_first, block).split(both))
        output = linear(_swiglu_of(swiglu)(gate, up), down[expert], last_bias)
        result[rows] += (weights[rows, places, None] * output).to(x.dtype)
    return result


_opaque.register_fake(lambda x, *_: x.new_empty(x.shape))


def _swiglu_of(numbers: Sequence[float]) -> SwiGlu:
    alpha, beta, limit, is_gelu = numbers
    return SwiGlu(alpha, beta, limit, bool(is_gelu))


@rule("vllm_mpk.experts")
def _experts(
    builder: Builder,
    x: Any,
    ids: Any,
    weights: Any,
    gate_up: Any,
    down: Any,
    biases: Any,
    swiglu: list[float],
    is_transposed: bool,
    *order: Any,
) -> Elements:
    source = token_rows(builder, x, -1)
    choices, routed = router_part(ids, "choices"), router_part(weights, "weights")
    logits, router = routed.logits, routed.router
    if (choices.logits, choices.router) != (logits, replace(router, renormalized=False)):
        raise UnsupportedError("unknown operator: experts chosen and weighed by different routers")
    both, last = (matrix(weight, transposed=False) for weight in (gate_up, down))
    if is_transposed:
        both, last = _by_output(builder, both), _by_output(builder, last)
    inner = builder.shape_of(last)[-1]
    shapes = [(router.experts, 2 * inner, source.size), (router.experts, source.size, inner)]
    for weight, shape in zip((both, last), shapes, strict=True):
        if (found := builder.shape_of(weight)) != shape:
            raise UnsupportedError(f"{weight.name} has shape {list(found)}, not {list(shape)}")

    gate_order = GateOrder(*order)
    if both.format != PLAIN and (gate_order.block or not both.format.can_start_at(inner)):
        raise UnsupportedError(f"{both.name} has scales for gates and ups that are interleaved")
    gate = _select(builder, both, "gate", lambda x: gate_order.split(x)[0])
    up = _select(builder, both, "up", lambda x: gate_order.split(x)[1])
    gate_bias, up_bias, bias = _biases(builder, biases, shapes, gate_order)
    fields = gate, up, _swiglu_of(swiglu), gate_bias, up_bias, routed.factors
    gated = builder.add(GatedExperts(router.top_k * inner, source, logits, router, *fields))
    weight = _select(builder, last, "runs", lambda x: x[:, None])
    mixture = builder.add(Mixture(source.size, gated, weight, bias))
    return Elements.of(mixture, (TOKENS, source.size))


def _by_output(builder: Builder, transposed: Weight) -> Weight:
    """Views [experts, inputs, outputs] the other way. An output's weights must lie together."""
    rows = builder.weights[transposed.name].mT
    if transposed.format != PLAIN or rows.stride(-1) != 1:
        raise UnsupportedError(f"{transposed.name} holds transposed weights")
    weight = replace(transposed, name=f"{transposed.name}:by_output")
    builder.weights[weight.name] = rows
    return weight


def _biases(
    builder: Builder, values: Sequence[Any], shapes: Sequence[tuple[int, ...]], order: GateOrder
) -> list[Weight | None]:
    """Returns those of the gates, the ups and the downs. `shapes` are those of the matrices."""
    if not values:
        return [None] * 3
    both, last = (matrix(x, transposed=False) for x in values)
    for bias, shape in zip((both, last), shapes, strict=True):
        if (found := builder.shape_of(bias)) != shape[:2]:
            raise UnsupportedError(f"{bias.name} has shape {list(found)}, not {list(shape[:2])}")
    if order.block > 1:  # One stride could not step through them.
        raise UnsupportedError(f"{both.name} has biases in blocks of {order.block}")
    gate, up = (replace(both, name=f"{both.name}:{half}") for half in ("gate", "up"))
    for half, view in zip((gate, up), order.split(builder.weights[both.name]), strict=True):
        builder.weights[half.name] = view.flatten(1)
    return [gate, up, last]


def _select(
    builder: Builder, whole: Weight, name: str, select: Callable[[torch.Tensor], torch.Tensor]
) -> Weight:
    """`select` gives some of a part's rows, as [experts, blocks, block rows, columns].

    Only values with a row for each output are put in runs. Other parts are never interleaved.
    """
    weight = replace(whole, name=f"{whole.name}:{name}")
    for part in whole.format.parts:
        blocks = select(builder.weights[whole.part_name(part)])
        if part == "weight" and whole.format.granule == 1:
            run = run_length(blocks.shape[1] * blocks.shape[2])
            builder.weights[weight.name] = blocks.view(whole.size, -1, run, blocks.shape[-1])
        else:
            builder.weights[weight.part_name(part)] = blocks[:, 0]
    return weight


def _parts(weight: Weight, prefix: str = "") -> dict[str, Weight]:
    return {prefix + x: Weight(weight.part_name(x), 0, weight.size) for x in weight.format.parts}


def _epilogue(node: GatedExperts) -> dict[str, Any]:
    """Both halves of a mixture get these fields, so that they share their code."""
    has_biases, has_factors = node.gate_bias is not None, node.factors is not None
    return {"swiglu": node.swiglu, "has_biases": has_biases, "has_factors": has_factors}


@lowering(GatedExperts)
def _lower_gated(node: GatedExperts, context: Context) -> Operator:
    x = node.input
    source, norm = peel_norm(x, x.size) if context.fused_norms else (x, None)
    fields = {"gated": True, "format": node.gate.format, **_epilogue(node), **norm_fields(norm)}
    body = Experts(context.target, node.router, x.size, node.inner, **fields)
    return body.on(
        input=source,
        norm=norm.weight if norm else None,
        logits=node.logits,
        **_parts(node.gate),
        **_parts(node.up, "up_"),
        **({"bias": node.gate_bias, "up_bias": node.up_bias} if body.has_biases else {}),
    )


@residual_lowering(Stage.NESTED_SUM)
def lower_mixture(x: Columns, residual: Columns | None, context: Context) -> Operator | None:
    """Takes the routed experts' sum, to which `x` may add a shared expert's output."""
    for routed, shared in x.node.as_sums() if x.is_whole else []:
        outputs, scale, soft_cap = peel_scale(routed)
        if not (isinstance(node := outputs.node, Mixture) and outputs.is_whole) or soft_cap:
            continue
        gated, shared_gate = node.gated, None
        if shared and shared.is_whole and isinstance(product := shared.node, SigmoidGate):
            shared, shared_gate = product.input, product.gate
        fields = {"gated": False, "format": node.weight.format, "scale": scale, **_epilogue(gated)}
        body = Experts(context.target, gated.router, node.width, gated.inner, **fields)
        return body.on(
            input=gated.whole,
            logits=gated.logits,
            **_parts(node.weight),
            **({"bias": node.bias} if body.has_biases else {}),
            **({"factors": gated.factors} if body.has_factors else {}),
            shared=shared,
            shared_gate=shared_gate,
            residual=residual,
        )
    return None


@dataclass(frozen=True)
class Experts(Gemm):
    """Runs half of a mixture, over the experts that the rows choose by the router's logits.

    The gated half may start with a norm, and writes `inner` columns for each of a row's choices.
    The other projects and mixes those, and may add a shared expert's output and a residual.
    A guess at the logits only tells the kernel what to prefetch.
    """

    target: Target
    router: Router
    width: int
    inner: int
    gated: bool
    norm_offset: float | None = None  # It is None without a norm.
    epsilon: float = 0.0
    scale: float = 1.0
    swiglu: SwiGlu = SwiGlu()  # noqa: RUF009 (it is immutable)
    has_biases: bool = False
    has_factors: bool = False

    strided = (*Gemm.strided, *_BIASES)
    has_parts = takes_all_sms = True
    awaits_all_rows = ("logits",)
    reads_early: ClassVar[tuple[str, ...]] = ("logits", "guess")
    # An idle row's input is never read, and neither is the guess in a large batch.
    reads_late = ("input", "guess")

    def __post_init__(self) -> None:
        experts, top_k = self.router.experts, self.router.top_k
        if experts > MAX_EXPERTS or top_k > MAX_TOP_K:
            raise UnsupportedError(
                f"a router picks {top_k} of {experts} experts, "
                f"and the limit is {MAX_TOP_K} of {MAX_EXPERTS}"
            )
        if self.width % (n := self.target.mma.n) or self.inner % n:
            raise UnsupportedError(
                f"the experts' sizes, {self.width} and {self.inner}, are not multiples of {n}"
            )

    @property
    def operands(self) -> tuple[str, ...]:
        others = "shared", "shared_gate", "output", "guess", *RESIDUAL_OPERANDS
        biases = _BIASES if self.has_biases else ()  # Their slots would cost every task.
        factors = ("factors",) if self.has_factors else ()
        return "input", "norm", "logits", *self.matrix_operands, *others, *biases, *factors

    @property
    def k(self) -> int:
        return self.width if self.gated else self.inner

    def code_key(self) -> Hashable:
        return self.format, self.router, self.inner, self.swiglu, self.has_biases, self.has_factors

    def constants(self) -> dict[str, float]:
        return {
            **asdict(self.router),
            **self.swiglu._asdict(),
            "has_biases": self.has_biases,
            "has_factors": self.has_factors,
            "inner": self.inner,
            "whole_k_blocks": self.k % BLOCK_K == 0,
        }

    def options(self) -> dict[str, float | None]:
        return {
            "norm_offset": self.norm_offset,
            "scale": None if self.gated else self.scale,
            "pushes": None if self.gated else self.pushes,
            "run_bits": int(math.log2(run_length(self.inner if self.gated else self.width))),
        }

    def arguments(self) -> tuple[int, float]:
        return self.k, self.epsilon

    def cost(self) -> int:
        """This is the cost of one row."""
        outputs = 2 * self.inner if self.gated else self.width
        return self.router.top_k * self.format.bytes(outputs, self.k)

    def tiles(self, sms: int) -> list[Tile]:
        if self.gated:
            return [Tile(0, self.router.top_k * self.inner, part, sms) for part in range(sms)]
        return cut(
            self.width, self.target.mma.n, max(sms, ceil_div(self.width, self.target.block_n))
        )

    def reads(self, tile: Tile) -> Regions:
        own = range(tile.begin, tile.end)
        return {
            "input": range(self.width if self.gated else self.router.top_k * self.inner),
            "logits": range(self.router.experts),
            "guess": range(self.router.experts),
            "shared": own,
            "shared_gate": range(1),
            **residual_regions(tile),
        }

    def weight_rows(self, tile: Tile) -> dict[str, range]:
        by_expert = *self.matrix_operands, *_BIASES, "factors"
        return dict.fromkeys(by_expert, range(self.router.experts))

    def experts_counted(self, tile: Tile, rows: list[Row], tensors: Tensors) -> int:
        if not self.gated or tile.part:
            return 0
        return len(choices_by_expert(self.router, rows, tensors["logits"]))

    def run(self, tile: Tile, rows: list[Row], tensors: Tensors) -> None:
        chosen = choices_by_expert(self.router, rows, tensors["logits"])
        (self._gate if self.gated else self._mix)(tile, chosen, tensors)

    def _share(self, tile: Tile, experts: list[int]) -> Iterator[tuple[int, slice]]:
        """Yields this part's even share of the experts' outputs."""
        n = self.target.mma.n
        mma_tiles = len(experts) * self.inner // n
        begin, end = (mma_tiles * (tile.part + i) // tile.parts * n for i in (0, 1))
        for nth in range(begin // self.inner, ceil_div(end, self.inner)):
            start = nth * self.inner
            yield experts[nth], slice(max(begin - start, 0), min(end - start, self.inner))

    def _gate(self, tile: Tile, chosen: dict[int, list[Choice]], tensors: Tensors) -> None:
        x, output = tensors["input"].float(), tensors["output"].unflatten(1, (-1, self.inner))
        if self.norm_offset is not None:
            x = rms_norm(x, tensors["norm"], self.norm_offset, self.epsilon)
        # Other rows' choices move the spans, and in float32 a span's length changes the last bits.
        x = x.double()
        for expert, span in self._share(tile, list(chosen)):
            gate, up = (self._rows(x, expert, span, tensors).double() for x in PREFIXES)
            gate_bias, up_bias = (self._bias(x, expert, span, tensors) for x in PREFIXES)
            for row, place, _ in chosen[expert]:
                halves = gate @ x[row] + gate_bias, up @ x[row] + up_bias
                output[row, place, span] = self.swiglu(*halves)

    def _mix(self, tile: Tile, chosen: dict[int, list[Choice]], tensors: Tensors) -> None:
        span, x = slice(tile.begin, tile.end), tensors["input"].unflatten(1, (-1, self.inner))
        total = torch.zeros(len(x), tile.end - tile.begin)
        if "shared" in tensors:
            share = tensors["shared_gate"].float().sigmoid() if "shared_gate" in tensors else 1
            total += share * tensors["shared"][:, span]
        for expert, choices in chosen.items():
            matrix, bias = (read("", expert, span, tensors) for read in (self._rows, self._bias))
            scale = self.scale * (float(tensors["factors"][expert]) if self.has_factors else 1)
            for row, place, weight in choices:
                total[row] += scale * weight * (matrix @ x[row, place].float() + bias)
        store_with_residual(tensors, span, total)

    def _bias(self, prefix: str, expert: int, span: slice, tensors: Tensors) -> torch.Tensor:
        return tensors[f"{prefix}bias"][expert, span] if self.has_biases else torch.zeros(())

    def _rows(self, prefix: str, expert: int, span: slice, tensors: Tensors) -> torch.Tensor:
        parts = {name: x[expert].flatten(0, -2) for name, x in self.parts(tensors, prefix).items()}
        return self.format.read(parts, range(span.start, span.stop), self.k)
