"""The megakernel verifies the chains of SGLang's own drafters."""

import pytest
from drafters import make_target, save_with_drafter
from engines import ON_GPU, counting, prompts
from servers import status, switch
from sglang_servers import (
    INTERPRETED,
    MARKS,
    ON_TRITON,
    ROUTED,
    assert_greedy,
    generate,
    matching,
    serve,
)

pytestmark = MARKS
DRAFTS = 3


@pytest.fixture(scope="module")
def model():
    return make_target()


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eagle3")
    layers = {"eagle_aux_hidden_state_layer_ids": [-1, 0, 1]}  # SGLang adds 1 to each.
    pair = save_with_drafter(model, "eagle3", folder, {"eagle_config": layers})
    flags = (
        f"{ROUTED} --speculative-algorithm EAGLE3 --speculative-draft-model-path {pair.drafter} "
        f"--speculative-eagle-topk 1 --speculative-num-steps {DRAFTS} "
        f"--speculative-num-draft-tokens {DRAFTS + 1} --max-running-requests 2 "
        "--context-length 64 --skip-server-warmup"
    )
    flags += ON_TRITON + " --cuda-graph-backend-decode disabled" * (not ON_GPU)
    with serve(pair.target, folder, flags, ["tree_kernels"], **INTERPRETED) as client:
        yield client


def test_the_start_up_check_covers_what_the_drafter_reads(server):
    program = status(server)["program"]
    assert (program["speculation"]["method"], program["speculation"]["drafts"]) == ("eagle3", 3)
    assert program["self_check"].keys() == {"logits", "kv", "aux_0", "aux_1", "aux_2"}


def test_drafts_are_accepted_as_on_stock_and_the_output_is_the_targets(server, model):
    token_lists, tokens, steps = prompts(3, 6), 12, {}
    for enabled, path in {False: "disabled", True: "tokens"}.items():
        switch(server, enabled).raise_for_status()
        with counting(status, server) as counts:
            replies = generate(server, token_lists, tokens)
        assert_greedy(model, token_lists, replies)
        assert counts.keys() == {path} and counts[path] >= 2 * (tokens - 1)
        steps[path] = sum(reply["meta_info"]["spec_verify_ct"] for reply in replies)
    assert steps["tokens"] == pytest.approx(steps["disabled"], abs=2 * ON_GPU)
    assert 2 * (tokens - 1) / (DRAFTS + 1) < steps["tokens"] < 0.75 * 2 * (tokens - 1)
    assert status(server)["engine_sampled"].keys() == {"speculation"}


def test_accepted_rows_have_the_targets_log_probabilities(server, model):
    assert matching(server, model, prompts(4), 6).keys() == {"tokens"}
