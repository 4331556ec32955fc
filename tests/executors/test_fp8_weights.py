"""FP8 weights on both executors, against float32 arithmetic on the dequantised weights."""

import itertools

import pytest
import torch
from models import BATCHES, ODD, SPLIT_FROM, make_model, make_other, with_uneven_blocks
from rig import Rig

from vllm_mpk import UnsupportedError
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.formats import FP8, FP8_BLOCKS, FP8_ROWS
from vllm_mpk.measure.quantizing import hold, matrices, quantize
from vllm_mpk.ops.dequantize import Quantized
from vllm_mpk.ops.sampling import Sampling

each_format = pytest.mark.parametrize("format", [FP8_ROWS, FP8_BLOCKS], ids=lambda x: x.name)


@each_format
def test_a_weight_is_its_value_times_its_blocks_scale(format):
    weight = torch.randn(2, 200, 300, generator=torch.Generator().manual_seed(0))
    weight[1, 130:] *= 50
    quantized = Quantized.of("weight", weight, format)
    result = quantized.dequantized(torch.float32)
    for expert, output, input in itertools.product((0, 1), (0, 127, 128, 199), (0, 127, 128, 299)):
        at = (output // 128, input // 128) if format is FP8_BLOCKS else (output, 0)
        value = quantized.values[expert, output, input].float()
        assert result[expert, output, input] == value * quantized.scales[expert][at]
    assert (result - weight).norm() < 0.04 * weight.norm()


@each_format
def test_sizes_that_no_block_divides_match(device, format):
    model = with_uneven_blocks(make_model("llama", device, mlp_bias=True, **ODD))
    rig = Rig(quantize(model, lambda path: format))
    for pasts in BATCHES if device != "cpu" else BATCHES[:2]:
        assert rig.worst_error(pasts) <= 1


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [None, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_formats_mix_in_one_model(device, dtype):
    def format_of(path):
        if "layers.0" in path:
            return None if "k_proj" in path else FP8_BLOCKS
        return FP8_BLOCKS if "up_proj" in path else FP8_ROWS

    model = with_uneven_blocks(make_model("qwen3", device, dtype, hidden_size=1024))
    assert Rig(quantize(model, format_of)).worst_error([39, SPLIT_FROM + 9]) <= 1


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@each_format
def test_layers_of_qwen3_8b_match(format):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    model = with_uneven_blocks(make_model("qwen3", "cuda", **sizes, **heads))
    rig = Rig(quantize(model, lambda path: None if "lm_head" in path else format))
    for pasts in BATCHES:
        assert rig.worst_error(pasts) <= 1


@pytest.mark.parametrize(
    ("codes", "scale"),
    [(range(8), 8.0), (range(0x78, 0x7F), 2e-4), (range(0x7F), 5e-4)],
    ids=["subnormals", "the largest", "all"],
)
def test_every_value_is_read(device, codes, scale):
    """The matrices hold only these codes, with either sign, and have one scale each."""
    model, generator = make_model("qwen3", device), torch.Generator().manual_seed(0)
    for path, module, name in list(matrices(model)):
        shape = module.weight.shape
        bits = torch.randint(codes.start, codes.stop, shape, generator=generator)
        bits += 0x80 * torch.randint(2, shape, generator=generator)
        values, scales = bits.byte().view(FP8).to(device), torch.tensor(scale, device=device)
        hold(module, name, Quantized.recognize(path, values, scales))
    assert Rig(model).worst_error([39, 5]) <= 1


def test_activations_of_any_size_are_read(device):
    """The first down projection's inputs are far above float16's range, and the second's below."""
    model = make_model("qwen3", device)
    for layer, factor in zip(model.model.layers, (2.0**30, 2.0**-30), strict=True):
        layer.mlp.up_proj.weight *= factor
        layer.mlp.down_proj.weight /= factor
    assert Rig(quantize(model, lambda path: FP8_ROWS)).worst_error([39, 5]) <= 1


def test_a_nan_reaches_its_own_row_and_no_other(device):
    model = make_model("qwen3", device)
    rig = Rig(quantize(model, lambda path: FP8_ROWS)).start([9, 5, 7])
    rig.cache[0, rig.inputs.block_table[1, 0]] = torch.nan
    outputs = rig.step()
    assert outputs.logits[1].isnan().all() and rig.error(outputs, rows=[0, 2]) <= 1


@pytest.mark.parametrize(
    ("name", "format", "sizes"),
    [
        ("qwen3_moe", FP8_BLOCKS, {"hidden_size": 1152, "moe_intermediate_size": 384}),
        ("qwen2_moe", FP8_ROWS, {"moe_intermediate_size": 88}),
        pytest.param("mixtral", FP8_BLOCKS, {"intermediate_size": 1152}, marks=pytest.mark.slow),
    ],
    ids=["blocks", "rows and a shared expert", "a long down projection"],
)
def test_experts_match(device, name, format, sizes):
    """Every row takes every expert, so that rounding cannot change the choice."""
    experts = {"num_local_experts": 3} if name == "mixtral" else {"num_experts": 3}
    model = with_uneven_blocks(make_other(name, device, num_experts_per_tok=3, **experts, **sizes))
    rig = Rig(quantize(model, lambda path: None if path.endswith("gate.weight") else format))
    for pasts in BATCHES if device != "cpu" else BATCHES[:2]:
        assert rig.worst_error(pasts) <= 1


def test_scales_are_read_in_place_by_their_strides(device):
    model = quantize(with_uneven_blocks(make_model("qwen3", device)), lambda path: FP8_BLOCKS)
    layer = model.model.layers[0].self_attn.o_proj
    values, scales = layer.quantized["weight"].values, layer.quantized["weight"].scales
    by_columns = scales.T.contiguous().T
    hold(layer, "weight", Quantized.recognize("o_proj", values, by_columns, (128, 128)))
    rig = Rig(model).start([39])
    assert rig.error(rig.step()) <= 1
    by_columns.copy_(scales.T)
    assert rig.error(rig.step(), fields=["logits"]) > 2


@pytest.mark.emulated
def test_a_rows_bits_do_not_depend_on_its_batch(device):
    rig = Rig(quantize(make_model("qwen3", device), lambda path: FP8_BLOCKS))
    rig.start([11 + row for row in range(32 if device != "cpu" else 3)], steps=3)
    whole = rig.step().logits
    if device != "cpu":
        for rows in (1, 2, 3, 8, 16):
            assert torch.equal(rig.decoder.step(rows, 50).logits, whole[:rows])
    burst = rig.decoder.burst([Sampling(budget=2)] * len(whole), 50)
    assert torch.equal(burst.tokens[:, 0], whole.argmax(-1))


def test_floors_count_values_and_scales():
    model = make_model("qwen3", dtype=torch.bfloat16, num_hidden_layers=1)
    plain = trace_causal_lm(model).weight_bytes
    quantize(model, {"model.layers.0.mlp.down_proj.weight": FP8_BLOCKS}.get)
    quantize(model, {"lm_head.weight": FP8_ROWS}.get)
    saved = (256 * 512 - 4 * 2 * 4) + (1000 * 256 - 4 * 1000)
    assert trace_causal_lm(model).weight_bytes == plain - saved


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"values": torch.zeros(256, 384, dtype=torch.float8_e5m2)}, "quantized to .*e5m2"),
        ({"values": torch.zeros(384, 256, dtype=FP8).T}, "not contiguous rows"),
        ({"scales": torch.ones(2, 3, dtype=torch.int32)}, "scales of torch.int32"),
        ({"scales": torch.ones(3, 2)}, r"shape \[3, 2\], not \[2, 3\]"),
        ({"scales": torch.ones(256), "block": None}, r"shape \[256\], not \[256, 1\]"),
        ({"block": (64, 64)}, "blocks of 64 x 64"),
    ],
)
def test_other_forms_are_declined_by_name(change, cause):
    usual = {"values": torch.zeros(256, 384, dtype=FP8), "scales": torch.ones(2, 3)}
    with pytest.raises(UnsupportedError, match=f"o_proj .*{cause}"):
        Quantized.recognize("o_proj", **{**usual, "block": (128, 128), **change})
