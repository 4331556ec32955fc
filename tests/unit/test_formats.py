"""Each format holds what its checkpoint means, as arithmetic on the plain codes gives it."""

import itertools

import pytest
import torch

from vllm_mpk import UnsupportedError
from vllm_mpk.ir import tiled
from vllm_mpk.ir.formats import FP8
from vllm_mpk.ir.int4 import Machete
from vllm_mpk.ir.packed import PACKED, PATCHES
from vllm_mpk.ops.dequantize import Quantized

SHAPES = [(16, 1024), (21, 1096), (3, 24, 200)]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def seeded_and_in_small_slabs(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(tiled, "SLAB_WEIGHTS", 5000)


def random_codes(shape):
    """Returns one code for each weight, and the same two to a byte."""
    codes = torch.randint(16, shape)
    return codes, (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()


def by_group(shape, group):
    return *shape[:-1], -(-shape[-1] // group)


def spread(x, group, shape):
    return x.float().repeat_interleave(group, -1)[..., : shape[-1]]


def assert_holds(quantized, expected):
    assert torch.equal(quantized.dequantized(torch.float32), expected)
    assert torch.equal(quantized.read(range(5, 14)), expected[..., 5:14, :])
    experts = expected[..., 0, 0].numel()
    stored = sum(x.untyped_storage().nbytes() for x in quantized.parts.values())
    assert stored == experts * quantized.format.bytes(*expected.shape[-2:])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_copy_of_int4_holds_its_codes_less_their_zeros_times_their_scales(shape):
    for group, has_zeros in itertools.product((32, 64, 128, 256, shape[-1]), (False, True)):
        codes, pairs = random_codes(shape)
        scales = torch.randn(by_group(shape, group)).bfloat16()
        zeros = torch.randint(16, scales.shape) if has_zeros else None
        centred = codes - (spread(zeros, group, shape) if has_zeros else 8)
        quantized = Quantized.int4("w", pairs, scales, zeros, group)
        assert_holds(quantized, centred * spread(scales, group, shape))


@pytest.mark.parametrize(("group", "has_zeros"), [(64, True), (128, False), (256, True)])
def test_machetes_tensors_are_read_in_place(group, has_zeros):
    codes, _ = random_codes(shape := (256, 256))
    n, k = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    word = (k // 64 * 16 + n // 16) * 128 + (n % 8 * 4 + k % 8 // 2) * 4 + k % 64 // 16
    nibble = k % 2 * 4 + k % 16 // 8 * 2 + n % 16 // 8
    words = torch.zeros(32 * 256, dtype=torch.int64)
    words.index_add_(0, word.flatten(), (codes << 4 * nibble).flatten())
    prepacked = words.int().view(256, 32).T
    scales, zeros = torch.randn(2, 256 // group, 256).bfloat16()
    quantized = Quantized.machete(
        "w", prepacked, scales.clone(), zeros.clone() if has_zeros else None
    )
    factors = spread(scales.T, group, shape)
    expected = (
        codes * factors + spread(zeros.T, group, shape) if has_zeros else (codes - 8) * factors
    )
    assert_holds(quantized, expected)
    assert quantized.values.data_ptr() == prepacked.data_ptr()
    pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    assert torch.equal(Machete.prepack(pairs).view(torch.int32), words.int())


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_copy_of_mxfp4_holds_its_values_times_their_powers_of_two(shape):
    codes, pairs = random_codes(shape)
    scales = torch.randint(70, 180, by_group(shape, 32)).byte()
    expected = E2M1[codes] * spread(2.0 ** (scales.double() - 127), 32, shape)
    assert_holds(Quantized.mxfp4("w", pairs, scales), expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_copy_of_nvfp4_holds_its_values_times_both_scales(shape):
    """The scales are of every finite e4m3, so some are subnormal, zero or negative."""
    codes, pairs = random_codes(shape)
    size = by_group(shape, 16)
    scales = (torch.randint(0x7F, size) + 0x80 * torch.randint(2, size)).byte().view(FP8)
    global_scales = torch.rand(*shape[:-1], 1)
    expected = E2M1[codes] * spread(scales, 16, shape) * global_scales
    assert_holds(Quantized.nvfp4("w", pairs, scales, global_scales), expected)


def packed(weight):
    values = PACKED.fill(PACKED.empty(weight.shape, weight.device), PACKED.encode, weight)
    return {"weight": values, "original": weight}


def unpacked_bits(parts):
    outputs, inputs = parts["original"].shape[-2:]
    return PACKED.unpack(parts, range(outputs), inputs).view(torch.int16)


def test_every_bit_pattern_survives_packing_without_its_original(monkeypatch):
    """Each is hidden among usual weights, 8 to a stage, and then among its own neighbours."""
    monkeypatch.undo()
    patterns = torch.arange(-(2**15), 2**15).short()
    usual = (torch.rand(2**16, 128) + 0.01).bfloat16().view(torch.int16)
    usual[torch.arange(2**16), torch.randint(128, (2**16,))] = patterns[torch.randperm(2**16)]
    for bits in (usual, patterns.view(-1, 1024)):
        weight = bits.view(torch.bfloat16)
        parts = packed(weight) | {"original": torch.zeros_like(weight)}
        assert torch.equal(unpacked_bits(parts), bits)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_stage_with_too_many_outliers_is_read_from_the_original(shape):
    weight = (torch.rand(shape) + 0.01).bfloat16()
    weight[..., 0, : 2 * PATCHES : 2] = 0
    assert PACKED.unpacked_share(weight) == 0
    assert torch.equal(unpacked_bits(packed(weight)), weight.view(torch.int16))
    weight[..., 1, 1] = torch.nan
    assert PACKED.unpacked_share(weight) == pytest.approx(
        1 / -(-shape[-2] // 8) / -(-shape[-1] // 1024)
    )
    assert torch.equal(unpacked_bits(packed(weight)), weight.view(torch.int16))


def test_copies_have_their_size_on_the_meta_device():
    with torch.device("meta"):
        codes = torch.empty(4096, 2048, dtype=torch.uint8)
        copies = [
            Quantized.int4("w", codes, torch.empty(4096, 32).bfloat16(), None, 128),
            Quantized.mxfp4("w", codes, codes[:, :128]),
            Quantized.nvfp4("w", codes, codes[:, :256], torch.ones(())),
        ]
    assert [8 * x.values.nbytes / 4096**2 for x in copies] == [4.125, 4.28125, 4.53125]


CODES, SCALES = torch.zeros(128, 96, dtype=torch.uint8), torch.ones(128, 3)


@pytest.mark.parametrize(
    ("make", "arguments", "cause"),
    [
        (Quantized.int4, (CODES.int(), SCALES, None, 64), "not bytes with two codes each"),
        (Quantized.int4, (CODES, SCALES, None, 96), "groups of 96 inputs"),
        (Quantized.int4, (CODES, SCALES, SCALES.T, 64), r"shape \[3, 128\], not \[128, 3\]"),
        (Quantized.int4, (CODES, SCALES.int(), None, 64), "scales of torch.int32"),
        (Quantized.mxfp4, (CODES, torch.ones(128, 6)), "scales of torch.float32"),
        (Quantized.nvfp4, (CODES, CODES[:, :12], torch.ones(128)), "for its global scales"),
        (Quantized.machete, (CODES, SCALES.T), "for Machete's scales or zeros"),
        (Quantized.machete, (CODES, torch.ones(3, 64)), "not Machete's for 64 outputs"),
        (Quantized.machete, (CODES, torch.ones(6, 128)), "6 groups of scales for 192 inputs"),
    ],
)
def test_other_forms_are_declined_by_name(make, arguments, cause):
    with pytest.raises(UnsupportedError, match=f"o_proj has .*{cause}"):
        make("o_proj", *arguments)
