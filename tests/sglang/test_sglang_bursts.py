"""Bursts and routing by time, in a real SGLang server with a small KV pool."""

import json
import time
from collections import Counter

import pytest
import torch
from engines import counting, prompts
from models import make_model
from servers import status, switch
from sglang_plugins import LAST_WIN
from sglang_servers import MARKS, ROUTED, assert_greedy, body_of, flush, generate, matching, serve

pytestmark = MARKS
BURST, POOL = 5, 128


@pytest.fixture(scope="module")
def model():
    return make_model("qwen3")


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bursts")
    flags = f"{ROUTED} --mpk-max-burst {BURST} --max-total-tokens {POOL} --max-running-requests 8"
    flags += " --schedule-conservativeness 0 --skip-server-warmup"
    # SGLang then stops at the first slot that it loses track of.
    checks = {f"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_{x}": "1" for x in ("BUSY", "IDLE")}
    plugins = "made_up_times", "seeded_draws"
    with serve(model, folder, flags, plugins, MPK_CACHE_DIR=str(folder), **checks) as x:
        generate(x, prompts(2), 6)  # The host's time is known from here on.
        yield x


def on_both_paths(server, *args, **options):
    """Requires that clients see the same on both, and returns the megakernel's replies."""
    seen = []
    for enabled in (False, True):
        switch(server, enabled).raise_for_status()
        replies = generate(server, *args, **options)
        seen.append(
            [(x["text"], x["output_ids"], x["meta_info"]["finish_reason"]) for x in replies]
        )
    assert seen[0] == seen[1]
    return replies


def test_bursts_are_greedy_and_end_at_each_requests_length(server, model):
    token_lists, lengths = prompts(3, 8, 5), (14, 9, 20)
    request = body_of(token_lists, 0)
    request["sampling_params"] = [
        request["sampling_params"] | {"max_new_tokens": n} for n in lengths
    ]
    before = status(server)
    replies = server.post("/generate", json=request).raise_for_status().json()
    after = status(server)
    assert [len(reply["output_ids"]) for reply in replies] == list(lengths)
    assert_greedy(model, token_lists, replies)
    assert after["tokens"] - before["tokens"] == sum(lengths) - 3
    assert after["launches"] - before["launches"] < 14 and after["bursts"][str(BURST)]
    assert after["engine_sampled"] == before["engine_sampled"]


def test_the_earliest_stop_in_a_burst_wins_and_its_kv_serves_later_requests(server, model):
    candidates = prompts(*[6] * 4, seed=2)
    continued = zip(candidates, generate(server, candidates, 5), strict=True)
    prompt, tokens = next(
        (x, y["output_ids"]) for x, y in continued if len({*y["output_ids"]}) == 5
    )
    token_lists, first = [prompt], 2  # The first burst makes tokens 1 to 5.
    words = [f"w{token}" for token in tokens]
    for stops in (
        {"stop_token_ids": [tokens[first]], "stop": words[first + 1]},
        {"stop": [words[first + 1], words[first]]},
    ):
        flush(server)
        (reply,) = on_both_paths(server, token_lists, 12, {"ignore_eos": False, **stops})
        assert reply["output_ids"] == tokens[: first + 1]
    flush(server)
    generate(server, token_lists, 12, {"ignore_eos": False, **stops})
    longer = prompt + tokens[: first + 2]
    assert generate(server, [longer], 1)[0]["meta_info"]["cached_tokens"] == len(longer) - 1
    assert matching(server, model, [longer])["tokens"]


def test_an_abort_of_a_stream_loses_no_slot(server):
    request = body_of(prompts(4)[0], 50, stream=True, rid="cut")
    with server.stream("POST", "/generate", json=request) as reply:
        events = (json.loads(x[5:]) for x in reply.iter_lines() if x.startswith("data: {"))
        counts = [next(events)["meta_info"]["completion_tokens"] for _ in range(3)]
        server.post("/abort_request", json={"rid": "cut"}).raise_for_status()
        *_, last = events
    assert counts == sorted(set(counts)) and last["meta_info"]["finish_reason"]["type"] == "abort"
    flush(server)
    time.sleep(0.2)  # An idle scheduler counts its slots.
    assert generate(server, prompts(3), 2)


def test_requests_survive_retraction_from_a_full_pool(server, model):
    token_lists = prompts(8, 9, 10, 11, seed=3)
    with counting(status, server) as counts:
        replies = generate(server, token_lists, 30, {"ignore_eos": False})
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    assert_greedy(model, token_lists, replies)
    assert counts["tokens"] > 60


def test_the_kernel_draws_from_the_filtered_distribution(server, model):
    token_lists, sampling = prompts(3, 3, 3, 3, seed=4), {"temperature": 3, "top_k": 3}
    before = status(server)["engine_sampled"]
    replies, ranks = generate(server, token_lists, 16, sampling), Counter()
    for prompt, reply in zip(token_lists, replies, strict=True):
        tokens = torch.tensor(prompt + reply["output_ids"])
        logits = model(tokens[None, :-1]).logits[0, len(prompt) :]
        ranks.update((logits > logits.gather(1, tokens[len(prompt) + 1 :, None])).sum(1).tolist())
    assert {0, 1, 2} <= ranks.keys() and ranks[0] + ranks[1] + ranks[2] >= 57
    assert status(server)["engine_sampled"] == before
    assert generate(server, token_lists[:1], 16, sampling)[0] != replies[0]


@pytest.mark.parametrize(
    "reason, sampling, options",
    [
        ("penalties", {"frequency_penalty": 1}, {}),
        ("penalties", {"logit_bias": {"7": 100}}, {}),
        ("logprobs", {}, {"return_logprob": True}),
        ("seed", {"temperature": 1, "sampling_seed": 5}, {}),
        ("joint_filters", {"temperature": 1, "top_k": 5, "top_p": 1e-6}, {}),
    ],
)
def test_sglang_samples_what_the_kernel_would_not_repeat(server, reason, sampling, options):
    before = status(server)["engine_sampled"].get(reason, 0)
    on_both_paths(server, prompts(4), 4, sampling, **options)
    assert status(server)["engine_sampled"][reason] == before + 3


def test_each_step_takes_the_path_that_was_timed_as_faster(server, model):
    assert len(status(server)["program"]["routing"]["timings"]) >= 5
    token_lists = prompts(LAST_WIN - 7)
    with counting(status, server) as counts:
        replies = generate(server, token_lists, 13)
    assert counts == {"tokens": 7, "slower": 5}  # No burst runs past the change of path.
    assert_greedy(model, token_lists, replies)
    with counting(status, server) as counts:
        generate(server, prompts(*[2] * 6), 8)
    assert counts["slower"] >= 6 * 5
