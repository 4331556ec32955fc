"""4-bit weights on both executors, against float32 arithmetic on the dequantised weights."""

import pytest
import torch
from models import BATCHES, ODD, make_model, make_other, rms
from rig import Rig

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.fp4 import MXFP4, NVFP4
from vllm_mpk.ir.int4 import Int4, Machete
from vllm_mpk.measure.quantizing import matrices, quantize
from vllm_mpk.ops.sampling import Sampling

# Machete takes these. Its K ends within a k-block, and 704 ends within a warp's part of one too.
MACHETE_SIZES = {"hidden_size": 1152, "intermediate_size": 1408, "vocab_size": 1024}
MACHETE_SIZES |= {"num_attention_heads": 11, "num_key_value_heads": 1}


def each(*formats):
    return pytest.mark.parametrize("format", formats, ids=lambda x: getattr(x, "name", None))


def with_uneven_groups(model):
    """Gives each 16 inputs of each output their own size and mean, so a misread scale shows."""
    generator = torch.Generator(model.device).manual_seed(1)
    for _, module, name in matrices(model):
        weight = getattr(module, name)
        *outputs, inputs = weight.shape
        draws = torch.rand(2, *outputs, -(-inputs // 16), generator=generator, device=model.device)
        sizes, means = draws.repeat_interleave(16, -1)[..., :inputs]
        weight += (means - 0.5) * weight.std()
        weight *= 1.5 * sizes**2 + 0.2
    return model


def assert_matches(model, format, device):
    """Routers stay plain."""

    def format_of(path):
        return None if path.endswith("gate.weight") else format

    rig = Rig(quantize(with_uneven_groups(model), format_of))
    for pasts in BATCHES if device != "cpu" else BATCHES[1:2]:
        assert rig.worst_error(pasts, steps=1) <= 1


@each(Int4.of(32, True), NVFP4)
def test_sizes_that_no_tile_divides_match(device, format):
    model = make_model("llama", device, mlp_bias=True, num_hidden_layers=1, **ODD)
    assert_matches(model, format, device)


@each(Machete.of(128, False), Machete.of(64, True))
def test_machetes_layout_matches(device, format):
    model = make_model("qwen3", device, attention_bias=True, num_hidden_layers=1, **MACHETE_SIZES)
    assert_matches(model, format, device)


@each(Int4.of(128, False), MXFP4)
def test_experts_match(device, format):
    """Every row takes every expert, so that rounding cannot change the choice."""
    sizes = {"hidden_size": 1152, "moe_intermediate_size": 88, "num_hidden_layers": 1}
    model = make_other("qwen2_moe", device, num_experts=3, num_experts_per_tok=3, **sizes)
    assert_matches(model, format, device)


def with_every_kind(model, last):
    """Each of the first layer's projections gets another format."""
    formats = {
        "q_proj": Machete.of(None, True),
        "k_proj": Int4.of(64, False, model.dtype),
        "v_proj": Int4.of(128, True, model.dtype),
        "o_proj": Machete.of(128, False),
        "gate_proj": NVFP4,
        "up_proj": NVFP4,
        "down_proj": last,
    }
    return quantize(with_uneven_groups(model), lambda path: formats.get(path.split(".")[-2]))


@pytest.mark.emulated
def test_formats_mix_in_a_float16_model(device):
    model = make_model("qwen3", device, torch.float16, num_hidden_layers=1)
    assert Rig(with_every_kind(model, Int4.of(32, False, model.dtype))).worst_error([39, 5]) <= 1


@pytest.mark.emulated
def test_a_rows_bits_do_not_depend_on_its_batch_and_a_nan_stays_in_its_row(device):
    rig = Rig(with_every_kind(make_model("qwen3", device, num_hidden_layers=1), MXFP4))
    rig.start([11 + row for row in range(18 if device != "cpu" else 3)], steps=3)
    outputs = rig.step()
    assert rig.error(outputs) <= 1
    if device != "cpu":
        for rows in (1, 2, 3, 8):
            assert torch.equal(rig.decoder.step(rows, 50).logits, outputs.logits[:rows])
    burst = rig.decoder.burst([Sampling(budget=2)] * 3, 50)
    assert torch.equal(burst.tokens[:, 0], outputs.logits[:3].argmax(-1))
    rig.cache[0, rig.inputs.block_table[1, 0]] = torch.nan
    logits = rig.decoder.step(3, 50).logits
    assert logits.isnan().all(-1).tolist() == logits.isnan().any(-1).tolist() == [0, 1, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_one_product_errs_less_than_rounded_weights_do_beside_massive_activations(device, dtype):
    """The codes' offset is taken off in float32, where a large input makes it large too."""
    model = make_model("qwen3", device, dtype, hidden_size=2048, num_hidden_layers=1)
    model.model.norm.weight[5::512] *= 300
    quantize(model, {"lm_head.weight": Int4.of(128, True, dtype)}.get)
    rig = Rig(model, tuning=Tuning(fused_norms=False))  # The head then reads `hidden` itself.
    outputs, head = rig.start([3, 9]).step(), model.lm_head.quantized["weight"]
    exact, stock = (
        outputs.hidden.float() @ head.dequantized(x).float().T for x in (torch.float32, dtype)
    )
    assert (rms(outputs.logits - exact) < rms(stock.to(dtype) - exact)).all()


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_layers_of_qwen3_8b_match():
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 1024}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    assert_matches(make_model("qwen3", "cuda", **sizes, **heads), Machete.of(128, False), "cuda")


@each(MXFP4, Int4.of(128, False))
def test_a_format_that_does_not_suit_float16_is_declined_by_name(format):
    model = quantize(make_model("qwen3", dtype=torch.float16), {"lm_head.weight": format}.get)
    with pytest.raises(UnsupportedError, match=f"lm_head.weight is stored as {format.name}"):
        trace_causal_lm(model)
