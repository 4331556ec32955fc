"""Families beyond Qwen and Llama, and float16, in real engines."""

import pytest
from engines import FEW, ON_GPU, prompts, running, save
from models import OTHERS, make_biased_mixture, make_model, make_other

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1 + pair / 50 for pair in range(48)],
    "long_factor": [2 + pair / 3 for pair in range(48)],
}


def assert_matches_in_vllm(model, folder, lengths=(39, 20, 500), **options):
    if ON_GPU and model.config.head_dim == 256:
        options["attention_backend"] = "TRITON_ATTN"
    with running(save(model, folder), block_size=16, **FEW, **options) as engine:
        with engine.counting() as counts:
            requests = engine.generate(prompts(*lengths), 8)
        assert counts == {"tokens": 7 * len(lengths)}
        assert engine.error(requests) <= 1


@pytest.mark.every_release
@pytest.mark.parametrize("name", OTHERS)
def test_a_family_matches_in_vllm(name, tmp_path):
    assert_matches_in_vllm(make_other(name, fresh_class=True), tmp_path)


@pytest.mark.every_release
@pytest.mark.parametrize(("longest", "lengths"), [(256, (39, 200)), (2048, (260, 900))])
def test_long_rope_matches_in_vllm(longest, lengths, tmp_path):
    """vLLM picks the factors by the longest context, and transformers by each prompt's."""
    options = {"rope_parameters": LONG_ROPE.copy(), "original_max_position_embeddings": 256}
    model = make_other("phi3 with partial RoPE", **options)
    assert_matches_in_vllm(model, tmp_path, lengths, max_model_len=longest)


@pytest.mark.cpu
def test_biased_and_grouped_routing_matches_in_vllm(tmp_path):
    assert_matches_in_vllm(make_biased_mixture(fresh_class=True), tmp_path, (39, 20))


def test_float16_matches_in_vllm(tmp_path):
    assert_matches_in_vllm(make_model("qwen3"), tmp_path, dtype="float16")
