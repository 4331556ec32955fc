"""The compiled decode step against transformers, on both executors."""

import functools

import pytest
import torch
from models import FAMILIES, SPLIT_FROM, make_model, with_negative_logits
from rig import SMALL_STEPS, Rig, rig_of

from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.build import row_limits
from vllm_mpk.runtime.decoder import LayerCache

LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
ROPE_SCALINGS = {
    "linear": {"factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 32768},
    "llama3": {
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
# hidden, intermediate, heads, KV heads, head size, vocabulary
SHAPES = {
    "hidden is not heads by head size": (192, 320, 8, 2, 128, 1000),
    "no tile divides": (1096, 2056, 6, 2, 64, 1001),
    "one head a group": (256, 264, 5, 5, 64, 77),
    "seven heads a group": (448, 512, 7, 1, 128, 1000),
    "more heads a group than warps": (256, 512, 22, 2, 64, 1000),
    "several passes a task": (64, 9000, 2, 1, 64, 20011),
}

# Each of these takes up to 25 GB of the GPU, so they run one after the other.
large = pytest.mark.xdist_group("large")


@functools.cache
def shared_rig(device):
    """Tuned as a large model is by default. The other rigs get a small model's defaults."""
    return Rig(make_model("qwen3", device, head_dim=128), tuning=Tuning())


@pytest.fixture
def rig(device):
    return shared_rig(device)


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("family", FAMILIES)
def test_families_match(device, family, head_size):
    rig = Rig(make_model(family, device, head_dim=head_size))
    assert rig.worst_error([39, 0, 130], steps=3) <= 1


def test_biases_on_every_projection_match(device):
    rig = Rig(make_model("llama", device, attention_bias=True, mlp_bias=True))
    assert rig.worst_error([20, 5]) <= 1


@large
@pytest.mark.gpu
def test_layers_of_qwen3_8b_match():
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 151936}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    rig = Rig(make_model("qwen3", "cuda", num_hidden_layers=4, **sizes, **heads))
    assert rig.worst_error([39]) <= 1
    assert rig.worst_error([39 + 31 * row for row in range(16)]) <= 1
    assert rig.worst_error([39 + 7 * row for row in range(32)]) <= 1
    assert rig.worst_error([4100, 7, 1500]) <= 1


def test_a_position_off_by_one_does_not_match(rig):
    rig.start([39]).inputs.positions[0] += 1
    assert rig.error(rig.step(), fields=["logits"]) > 2


def test_a_dropped_kv_page_does_not_match(rig):
    table = rig.start([100]).inputs.block_table
    table[0, 2] = table[0, 1]
    assert rig.error(rig.step(), fields=["logits"]) > 2


@pytest.mark.emulated
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 8, 9, 16, 17, 25, 32])
def test_every_batch_row_matches(rig, rows):
    assert rig.worst_error([1 + row * 37 % 101 for row in range(rows)]) <= 1


def test_a_batch_past_the_limit_is_refused(rig):
    with pytest.raises(ValueError, match="33 rows"):
        rig.start([3] * 33).step()


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_shapes_match(device, shape):
    names = "hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
    sizes = dict(zip([*names.split(), "vocab_size"], shape, strict=True))
    rig = Rig(make_model("qwen3", device, **sizes))
    assert rig.worst_error([50, 3] * 10) <= 1
    assert rig.worst_error([50]) <= 1
    assert rig.worst_error([SPLIT_FROM + 70, 3]) <= 1


@pytest.mark.parametrize("sms", [1, 3, 40])
def test_any_number_of_sms_matches(device, sms):
    assert Rig(make_model("qwen2", device), sms).worst_error([SPLIT_FROM + 5, 9, 64]) <= 1


def test_long_contexts_match(rig):
    assert rig.worst_error([SPLIT_FROM - 2, 5, 2500, SPLIT_FROM + 128], steps=4) <= 1


@large
@pytest.mark.gpu
def test_a_very_long_context_matches():
    # With grouped heads, the float32 reference would hold every pair's score in memory.
    model = make_model("qwen3", "cuda", head_dim=128, num_key_value_heads=4)
    assert Rig(model).worst_error([33000, 1]) <= 1


def test_too_low_a_length_bound_still_matches(rig):
    assert rig.start([1500, 20]).error(rig.step(longest=1)) <= 1


@pytest.mark.parametrize(
    ("device", "ranks"),
    [("cpu", 2), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (1, 2))],
)
def test_padded_vocabulary_rows_never_win(device, ranks):
    """Ranks pad their shards with rows of zeros. With one rank, only the kernel's tiles pad."""
    model = with_negative_logits(make_model("qwen3", device, vocab_size=1001))
    rig = rig_of(model, ranks, **SMALL_STEPS)
    logits = rig.start([10] * 3).step().logits
    assert logits.shape == (3, 1001) and logits.max() < 0
    samplings = [Sampling(), Sampling(temperature=1.3), Sampling(temperature=0.7, top_k=20)]
    assert rig.decoder.burst(samplings, 11) == [[1000]] * 3


@pytest.mark.parametrize("pasts", [[39], [900, 33, 64] * 4], ids=["short", "split"])
def test_a_repeated_step_is_bit_identical(rig, device, pasts):
    first = rig.start(pasts).step().logits
    for _ in range(1000 if device == "cuda" else 20):
        assert torch.equal(rig.step().logits, first)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1096, 9000), (3072, 5120)], ids=str)
def test_a_row_does_not_depend_on_its_batch(sizes):
    model = make_model("qwen3", "cuda", hidden_size=sizes[0], intermediate_size=sizes[1])
    rig = Rig(model).start([200, 1000] + [17] * 30)
    whole = rig.step().logits
    for rows in (1, 2, 3, 4, 5, 16, 17):
        assert torch.equal(rig.decoder.step(rows, 201 if rows == 1 else 1001).logits, whole[:rows])
    for tensor in rig.inputs[:5]:
        tensor.copy_(tensor.flip(0))
    assert torch.equal(rig.step().logits, whole.flip(0))


@pytest.mark.emulated
@pytest.mark.parametrize("sms", [2, 7])
def test_ragged_attention_is_dispatched_at_run_time_to_the_same_bits(device, sms):
    rig = Rig(make_model("qwen3", device), sms).start([5, 1200, 40, 700, 0, 9])
    first = rig.step()
    assert rig.error(first) <= 1
    repeats = 1000 if device == "cuda" else 10
    assert all(torch.equal(rig.step().logits, first.logits) for _ in range(repeats - 1))
    # Each of two layers has two KV heads. Their first items are the program's own tasks.
    items, parts = {2: (6, 1), 7: (10, 3)}[sms]
    assert rig.decoder.tasks_run() == {
        "static": repeats * rig.decoder.executors[1].program.count("tasks"),
        "dynamic": repeats * 2 * 2 * (items - parts),
    }
    rig.start([700] * 6).step()
    assert rig.decoder.tasks_run()["dynamic"] == repeats * 2 * 2 * (items - parts)


@pytest.mark.emulated
@pytest.mark.parametrize("block_size", [16, 64])
def test_stale_kv_is_ignored_around_block_edges(rig, block_size):
    pasts = [edge * block_size + offset for edge in (1, 2) for offset in (-2, -1, 0, 1)]
    clean_error = rig.start(pasts, block_size=block_size).error(stale := rig.step())
    assert rig.cache[:, 0].isnan().all() and rig.cache[:, 1:].isnan().any()
    rig.cache.nan_to_num_(0)
    assert clean_error <= 1 and torch.equal(rig.step().logits, stale.logits)


@pytest.mark.emulated
@pytest.mark.parametrize("length", [0, 1])
def test_a_padding_row_writes_no_kv(rig, length):
    inputs = rig.start([5, 40, 16, 9]).inputs
    inputs.slots[3], inputs.lengths[3], inputs.block_table[3] = -1, length, 0
    inputs.token_ids[3], inputs.positions[3] = 2**30, 2**40
    before = rig.cache.nan_to_num(7)
    outputs = rig.step()
    changed = (rig.cache.nan_to_num(7) != before).any(-1).any(2).flatten(1)
    for layer in changed:
        assert layer.nonzero().flatten().tolist() == sorted(inputs.slots[:3].tolist())
    assert rig.error(outputs, slice(3)) <= 1


@large
@pytest.mark.gpu
@pytest.mark.parametrize("elements", [2**30, 2**31, 2**32])
def test_blocks_past_32_bit_offsets_match(elements):
    rig = shared_rig("cuda")
    low = rig.start([70, 20], layout="BLHNC").step().logits
    rig.start([70, 20], steps=1, layout="BLHNC", first_block=elements // rig.cache.stride(1))
    assert torch.equal(rig.step().logits, low)
    assert rig.worst_error([70], layout="BLHNC", first_block=elements // rig.cache.stride(1)) <= 1


@pytest.mark.parametrize("block_size", [1, 48, 128])
def test_block_sizes_match(rig, block_size):
    assert rig.worst_error([127, 600], steps=3, block_size=block_size) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [1, 16, 48, 128])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_kv_layouts_match(layout, block_size):
    """Only the kernel computes addresses from strides. The reference leaves that to PyTorch."""
    rig = shared_rig("cuda")
    assert rig.worst_error([127, 600], steps=3, layout=layout, block_size=block_size) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("pasts", [[1, 31, 32, 100], [700, 5, 1500]], ids=max)
def test_sglangs_kv_layout_matches(pasts):
    """Keys and values apart, as [slots, heads, head size]. Padding rows all use slot 0."""
    rig, rows = shared_rig("cuda"), len(pasts)
    inputs = rig.start([*pasts, 1, 1, 1], steps=3, block_size=1).inputs
    pools = [[x[:, :, 0].contiguous() for x in layer.chunk(2, -1)] for layer in rig.cache]
    caches = {str(i): LayerCache(*(x[:, :, None] for x in pool)) for i, pool in enumerate(pools)}
    rig.decoder.bind(caches, inputs)
    for step in range(3):
        rig.advance(min(step, 1))
        for tensor in inputs[:5]:
            tensor[rows:] = 0
        inputs.lengths[rows:] = 1
        before = pools[-1][1].nan_to_num(7)
        assert rig.error(rig.step(), slice(rows)) <= 1
        changed = (pools[-1][1].nan_to_num(7) != before).flatten(1).any(1).nonzero().flatten()
        assert {0, *changed.tolist()} == set(inputs.slots.tolist())


@pytest.mark.parametrize("kind", ROPE_SCALINGS)
def test_rope_scaling_matches_far_into_the_context(device, kind):
    def scaled(**parameters):
        rope = {"rope_theta": 500000.0, **parameters}
        return make_model("llama", device, rope_parameters=rope, max_position_embeddings=131072)

    rig = Rig(scaled(rope_type=kind, **ROPE_SCALINGS[kind]))
    assert rig.worst_error([120, 30], stride=1000) <= 1
    rig.decoder = Rig(scaled(rope_type="default")).decoder
    assert rig.worst_error([120, 30], stride=1000) > 2


@pytest.mark.parametrize("tied", [True, False])
def test_tied_and_untied_heads_match(device, tied):
    model = make_model("llama", device, tie_word_embeddings=tied)
    assert torch.equal(model.lm_head.weight, model.model.embed_tokens.weight) == tied
    assert Rig(model).worst_error([12, 30]) <= 1


def test_polled_buffers_are_unwritten_again_after_any_batch(rig):
    for pasts in ([4] * 16, [SPLIT_FROM + 1, 2], [7]):
        rig.start(pasts).step()
        executor = rig.decoder.executors[max(pasts) > SPLIT_FROM]
        assert executor.buffers[0].view(torch.int16).eq(-1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["embed_tokens", "layers.0.mlp.up_proj", "norm"])
def test_weights_with_the_bits_of_unwritten_give_nan_and_no_time_out(name):
    """With one rank, the reference executor never polls."""
    rig = Rig(make_model("qwen3", "cuda")).start([5, 9])
    rig.model.model.get_submodule(name).weight.view(torch.int16)[..., :2] = -1
    assert rig.step().logits.isnan().all()


def test_weights_are_read_in_place(device):
    rig = Rig(make_model("qwen3", device))
    before = rig.start([12]).step().logits
    rig.model.lm_head.weight.mul_(2)
    assert torch.equal(rig.step().logits, 2 * before)


@pytest.mark.emulated
def test_a_graph_with_limits_gets_only_the_kernels_that_its_steps_can_reach(device):
    rig = rig_of(make_model("qwen3", device), 1, max_rows=9, max_context=SPLIT_FROM)
    (decoder,) = rig.decoder.ranks.decoders
    assert [row_limits(x.program) for x in decoder.executors] == [(8, 16)]
    assert rig.error(rig.start(range(9)).step(longest=SPLIT_FROM + 1)) <= 1  # A bound may be loose.
    with pytest.raises(ValueError, match="10 rows are outside"):
        rig.start(range(10)).step()
