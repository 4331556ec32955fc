"""Each kind of drafter, at several depths, with FP8 and on real weights."""

import json
from pathlib import Path

import pytest
from bursts import generate, seen
from drafters import make_target, save_pair
from engines import ON_GPU, prompts, save
from generation import SMOLLM2
from harness import checkpoints
from harness.fp8_attention import fp8_attention_options
from speculation import (
    GREEDY,
    NGRAM,
    acceptance,
    assert_as_stock,
    assert_partly_accepted,
    in_rounds,
    on_stock,
    speculating,
    verified,
)

pytestmark = pytest.mark.slow
COUNTING = [[*range(start, start + 14), start] for start in (80, 125)]  # They will repeat.
TWO = {"max_num_seqs": 2}  # The depths then reach each row limit, and no engine builds more.


def assert_every_path_is_as_stock(engine, inputs, tokens=14):
    for decode in (verified, in_rounds):
        assert_partly_accepted(assert_as_stock(engine, decode, inputs, max_tokens=tokens))


@pytest.mark.parametrize(
    ("method", "drafts", "overlapped"),
    [
        ("eagle3", 1, False),
        ("eagle3", 7, True),
        ("dflash", 15, True),
        ("eagle", 2, True),
        ("mtp", 2, False),
    ],
)
def test_drafters_at_each_depth(method, drafts, overlapped, tmp_path):
    pair = save_pair(method, tmp_path)
    with speculating(pair.target, pair.config(drafts), overlapped, **TWO) as engine:
        assert_every_path_is_as_stock(engine, prompts(13, 30))


@pytest.mark.parametrize("method", ["ngram", "suffix", "draft_model"])
def test_drafters_that_read_no_hidden_state(method, tmp_path):
    path, config = save(make_target(), tmp_path / "target"), {"method": method}
    if method == "draft_model":
        config["model"] = save(
            make_target(num_hidden_layers=1, num_key_value_heads=1), tmp_path / "drafter"
        )
    config = NGRAM if method == "ngram" else {**config, "num_speculative_tokens": 3}
    with speculating(path, config, overlapped=True, **TWO) as engine:
        if method == "suffix":  # It learns from each request, so no two runs accept alike.
            with acceptance(engine) as counts:
                ours = verified(engine, COUNTING, max_tokens=14, **GREEDY)
            assert_partly_accepted(counts)
            assert ON_GPU or seen(ours) == seen(on_stock(engine, COUNTING, max_tokens=14, **GREEDY))
        elif method == "draft_model":
            assert_partly_accepted(assert_as_stock(engine, verified, COUNTING, max_tokens=14))
        else:
            assert_every_path_is_as_stock(engine, COUNTING)


@pytest.mark.smoke
def test_a_drafter_with_a_window_has_a_kv_group_of_its_own(tmp_path):
    """Before 0.36, vLLM also cuts the target's layers into groups as deep as the drafter."""
    pair = save_pair("dflash", tmp_path, num_hidden_layers=4)
    file = Path(pair.drafter, "config.json")
    window = {"use_sliding_window": True, "sliding_window": 20}
    window["layer_types"] = ["sliding_attention"] * 2
    file.write_text(json.dumps(json.loads(file.read_text()) | window))
    with speculating(pair.target, pair.config(3), overlapped=True, **TWO) as engine:
        (groups,) = engine.llm.collective_rpc(lambda x: x.model_runner.block_tables.block_sizes)
        assert len(groups) > 1
        assert_every_path_is_as_stock(engine, prompts(13, 30), tokens=24)


def test_a_targets_window_moves_on_within_a_burst(tmp_path):
    path = save(make_target("mistral", sliding_window=24), tmp_path)
    with speculating(path, NGRAM, overlapped=True, **TWO) as engine:
        assert_every_path_is_as_stock(engine, COUNTING, tokens=40)


def test_fp8_weights_and_kv_take_a_drafter(tmp_path):
    """Stock rounds activations, so it may choose other tokens. Ours are the same at any depth."""
    pair = save_pair("eagle3", tmp_path, hidden_size=256, num_attention_heads=4)
    path = tmp_path / "fp8"
    options = checkpoints.write_fp8(pair.target, path, "compressed-channel")
    options |= {"kv_cache_dtype": "fp8", **fp8_attention_options()}
    made = []
    for drafts in (2, 5):
        with speculating(str(path), pair.config(drafts), **options, **TWO) as engine:
            with acceptance(engine) as counts:
                for decode in (verified, in_rounds):
                    made.append(seen(decode(engine, prompts(13), max_tokens=20, **GREEDY)))
            assert_partly_accepted(counts)
            assert "stock_noise" in engine.status()["program"]["fp8_check"]
    assert all(tokens == made[0] for tokens in made)


@pytest.mark.cpu  # The GPU tier needs no network.
def test_ngram_on_real_weights():
    text = "Repeat this: The quick brown fox jumps over the lazy dog by the river. The quick brown"
    made = []
    for drafts in (2, 6):
        config = {**NGRAM, "num_speculative_tokens": drafts}
        with speculating(SMOLLM2, config, overlapped=True, **TWO) as engine:
            inputs = [engine.llm.get_tokenizer().encode(text)]
            assert_every_path_is_as_stock(engine, inputs)
            made.append(seen(generate(engine, inputs, max_tokens=14, **GREEDY)))
    assert made[0] == made[1] and made[0][0][1].startswith(" fox jumps over the lazy dog")
