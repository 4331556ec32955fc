"""Real SGLang servers with the plugin, against transformers."""

import re
import sys

import forking
import pytest
import torch
from engines import ON_GPU, counting, prompts, save
from models import make_model, make_other, rms
from prometheus_client.parser import text_string_to_metric_families
from servers import VLLM_MPK, run, status
from sglang_servers import ADMIN, MARKS, MPK, assert_greedy, generate, matching, refusal, serve

from vllm_mpk._C import MAX_ROWS

pytestmark = MARKS
KEY = {"X-MPK-Admin-Key": "ours"}


def switch(server, enabled, headers=KEY, **more):
    return server.post("/v1/mpk/enable", json={"enabled": enabled, **more}, headers=headers)


@pytest.fixture(scope="class")
def model():
    return make_model("qwen3")


@pytest.fixture(scope="class")
def server(model, tmp_path_factory):
    flags = "--executor mpk --mpk-force --api-key secret --admin-api-key admin"
    flags += " --enable-return-hidden-states"
    flags += " --mpk-admin-key ours --mpk-start-disabled --mpk-max-burst 4 --enable-metrics"
    with serve(model, tmp_path_factory.mktemp("sglang"), flags, **{forking.VARIABLE: ""}) as client:
        assert not status(client)["enabled"]
        switch(client, True).raise_for_status()
        yield client


class TestOneServer:
    def test_the_start_up_check_passed(self, server):
        found = status(server)
        assert found["backend"] == ("cuda" if ON_GPU else "reference")
        assert 0 <= found["program"]["self_check"]["logits"] < 0.05

    def test_the_command_shows_the_status(self, server):
        generate(server, prompts(5), 6)
        url = str(server.base_url)
        text = run([*VLLM_MPK, "status", "--url", url, "--api-key", "secret"]).stdout
        for row in (
            r"Versions .* sglang 1\.",
            "Settings +--mpk-max-burst 4 --mpk-force .*--mpk-start-disabled",
            "Time by path +megakernel: ",
        ):
            assert re.search(row, text), text

    def test_metrics_join_sglangs_own_and_agree_with_the_status(self, server):
        generate(server, prompts(5), 6)
        page = server.get("/metrics", headers={"Accept-Encoding": "gzip"}).raise_for_status().text
        samples = [x for family in text_string_to_metric_families(page) for x in family.samples]
        values = {(x.name, x.labels.get("path") or x.labels.get("reason")): x for x in samples}
        found, tokens = status(server), values["vllm:mpk_tokens_total", None]
        theirs = values["sglang:max_total_num_tokens", None]
        assert tokens.value == found["tokens"] > 0
        assert tokens.labels["model_name"] == theirs.labels["model_name"]
        assert values["vllm:mpk_burst_length_sum", None].value >= 4
        assert values["vllm:mpk_stock_steps_total", "prefill"].value > 0
        steps = values["vllm:mpk_step_seconds_count", "megakernel"]
        assert steps.value == found["launches"]

    @pytest.mark.parametrize("lengths", [[5], [1, 70, 500], [9] * 20], ids=len)
    def test_decode_steps_match_and_are_counted(self, server, model, lengths):
        counts = matching(server, model, prompts(*lengths))
        assert counts.keys() == {"tokens"} and counts["tokens"] >= 3 * len(lengths)

    def test_stock_reads_the_kv_that_the_megakernel_left_in_the_radix_cache(self, server, model):
        (prompt,) = prompts(6, seed=1)
        (first,) = generate(server, [prompt], 12)
        longer = prompt + first["output_ids"]
        (second,) = generate(server, [longer], 1)
        assert second["meta_info"]["cached_tokens"] >= len(longer) - 1
        assert matching(server, model, [longer])["tokens"]

    def test_the_switch_moves_steps_to_stock_and_back(self, server, model):
        assert switch(server, False).json()["enabled"] is False
        counts = matching(server, model, prompts(7))
        assert switch(server, True).json()["enabled"] is True
        assert counts.keys() == {"disabled"}
        with counting(status, server) as counts:
            generate(server, prompts(7), 4)
        assert counts.keys() == {"tokens"}

    def test_the_routes_need_the_keys_and_a_plain_body(self, server):
        assert server.get("/v1/mpk/status", headers={"Authorization": ""}).status_code == 401
        assert switch(server, False, headers={}).status_code == 403
        assert "ours" not in re.findall(r"\w+", server.get("/server_info").text)
        assert switch(server, "no").status_code == 400

    def test_a_conditional_flip_yields_to_a_roll_back(self, server):
        def flip_if(enabled, count):
            return switch(server, enabled, if_flips=[count])

        seen = status(server)["flips"]
        borrowed = flip_if(False, seen).raise_for_status().json()
        assert (borrowed["enabled"], borrowed["configured"]) == (False, True)
        switch(server, False).raise_for_status()
        assert flip_if(True, seen + 1).status_code == 409 and not status(server)["enabled"]
        switch(server, True).raise_for_status()

    def test_a_foreign_page_cannot_flip_the_switch_by_any_route(self, server):
        assert (
            switch(server, False, {"Origin": "https://foreign.example", **KEY}).status_code == 403
        )
        change = {"server_args": {"mpk_enabled": 0}}
        assert server.post("/set_internal_state", json=change, headers=ADMIN).json() == [False]
        assert status(server)["enabled"]

    def test_sglangs_own_state_can_still_be_set(self, server):
        change = {"server_args": {"max_running_requests_cap": 40}}
        assert server.post("/set_internal_state", json=change, headers=ADMIN).json() == [True]

    def test_wide_steps_match_and_burst(self, server, model):
        token_lists = prompts(*[3] * (MAX_ROWS + 5), seed=2)
        assert matching(server, model, token_lists, 2).keys() == {"tokens"}
        with counting(status, server) as counts:
            replies = generate(server, token_lists, 5)
        assert_greedy(model, token_lists, replies)
        assert counts.keys() == {"tokens"}

    def test_hidden_states_come_from_the_megakernel(self, server, model):
        (prompt,) = prompts(5)
        with counting(status, server) as counts:
            (reply,) = generate(server, [prompt], 3, return_hidden_states=True)
        ours = torch.tensor(reply["meta_info"]["hidden_states"][1:])
        exact = model.model(torch.tensor([prompt + reply["output_ids"][:2]])).last_hidden_state
        assert counts.keys() == {"tokens"}
        assert (rms(ours - exact[0, -2:]) < (0.05 if ON_GPU else 1e-4) * rms(ours)).all()

    def test_ab_runs_unchanged(self, server, tmp_path):
        flags = "--concurrency 2 --rounds 4 --input-len 8 --output-len 6 --out ab"
        flags += " --api-key secret --admin-key ours"
        with counting(status, server) as counts:
            url = str(server.base_url)
            done = run([*VLLM_MPK, "ab", "--url", url, *flags.split()], cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        assert counts["tokens"] and counts["disabled"] and status(server)["enabled"]
        assert any(tmp_path.rglob("*.json"))

    def test_updated_weights_are_used(self, server, model, tmp_path):
        for weight in model.parameters():
            weight.copy_(weight.flip(0))
        change = {"model_path": save(model, tmp_path)}
        server.post("/update_weights_from_disk", json=change, headers=ADMIN).raise_for_status()
        counts = matching(server, model, prompts(9))
        assert counts["tokens"]


GEMMA = {"hidden_act": "gelu_pytorch_tanh"}
if not ON_GPU:  # only SGLang's GPU kernels apply soft caps
    GEMMA |= {"attn_logit_softcapping": None, "final_logit_softcapping": None}
FAMILIES = {  # with the settings that SGLang's classes need to compute what transformers does
    "llama": lambda: make_model("llama"),
    "gemma2": lambda: make_other("gemma2", **GEMMA),
    "qwen3_moe": lambda: make_other("qwen3_moe", mlp_only_layers=[]),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_beside_prompts_in_larger_pages(name, tmp_path):
    flags = "--disable-hybrid-swa-memory --page-size 16 --enable-mixed-chunk --mpk-max-burst 6"
    flags += " --disable-overlap-schedule" * (name == "llama")
    model, flags = FAMILIES[name](), f"{MPK} {flags} --chunked-prefill-size 32"
    with serve(model, tmp_path, flags, ["whole_pages"]) as server:
        assert matching(server, model, prompts(3, 90), 8).keys() == {"tokens"}
        with counting(status, server) as counts:  # SGLang mixes no step with log-probabilities
            replies = generate(server, prompts(11, 90, seed=1), 14)  # Bursts cross pages.
        assert_greedy(model, prompts(11, 90, seed=1), replies)
        assert max(map(int, status(server)["bursts"])) > 1
    assert counts.keys() == {"tokens", "mixed"}


def test_it_starts_with_a_float32_rope_table_and_leaves_a_large_batch_to_stock(tmp_path):
    flags = f"{MPK} --dtype bfloat16 --tokenizer-worker-num 2 --skip-server-warmup"
    with serve(make_model("qwen2"), tmp_path, flags, SGLANG_ROPE_CACHE_FP32="1") as server:
        generate(server, prompts(5), 3)
        assert all(status(server)["tokens"] for _ in range(8))
        rows = status(server)["program"]["max_tokens"] + 1
        generate(server, prompts(*[3] * rows), 8)
        assert status(server)["fallbacks"]["batch_size"] >= rows


def test_an_unsupported_flag_stops_start_up_by_name(tmp_path):
    log = refusal(make_model(), tmp_path, f"{MPK} --enable-fp32-lm-head")
    assert "a float32 head is not supported in SGLang (drop --enable-fp32-lm-head)" in log
    assert "To serve on stock SGLang instead, add --mpk-fallback" in log


def test_with_the_fallback_a_wrong_kernel_is_declined_and_stock_serves(tmp_path):
    flags = f"{MPK} --mpk-fallback"
    with serve(model := make_model(), tmp_path, flags, ["wrong_attention"]) as server:
        assert "the start-up check failed" in status(server)["declined"]
        assert switch(server, True).status_code == 409
        assert switch(server, False).json()["enabled"] is False
        counts = matching(server, model, prompts(5))
    assert counts.keys() == {"unsupported"}


def parsed(flags, prelude="pass"):
    """Whether SGLang's own parser, given these flags, made the plugin act."""
    script = (
        f"import sys; {prelude}; from sglang.srt import plugins, server_args; "
        "plugins.load_plugins(); server_args.prepare_server_args(sys.argv[1:]); "
        "print('vllm_mpk.engines.sglang.hooks' in sys.modules, 'vllm' in sys.modules)"
    )
    return run([sys.executable, "-c", script, "--model-path", "none", *flags.split()])


def test_only_the_flag_makes_the_plugin_act():
    assert parsed("").stdout == "False False\n"
    assert "--mpk-fallback needs --executor mpk" in parsed("--mpk-fallback").stderr


def posing_as(release):
    return f"from vllm_mpk.engines.sglang import releases; releases.version = lambda _: {release!r}"


def test_an_untested_release_is_refused_by_name():
    assert "SGLang 1.1.0 is untested (use 1.0.1, or" in parsed(MPK, posing_as("1.1.0")).stderr
    assert parsed(f"{MPK} --mpk-fallback", posing_as("1.0.2.dev1")).stdout == "False False\n"
