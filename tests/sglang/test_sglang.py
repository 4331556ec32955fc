"""Real SGLang servers with the plugin, against transformers."""

import sys
from contextlib import contextmanager
from importlib.util import find_spec

import forking
import pytest
import torch
from engines import ON_GPU, counting, prompts, save
from models import error_ratio, make_model, make_other, rms
from servers import PLAIN, VLLM_MPK, path_with, run, serving, status, switch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")]

SGLANG = [sys.executable, "-m", "sglang.launch_server"]
SMALL = "--max-total-tokens 4096 --max-running-requests 40 --context-length 1024 --sleep-on-idle"
if ON_GPU:
    SMALL += " --dtype bfloat16 --mem-fraction-static 0.95 --disable-prefill-cuda-graph"
else:
    SMALL += " --dtype float32 --device cpu --attention-backend torch_native"
MPK = "--executor mpk"
ADMIN = {"Authorization": "Bearer admin"}
PAGING_PLUGIN = """
import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

def require_whole_pages(runner, batch, *args, **kwargs):
    for request, length in zip(batch.req_pool_indices, batch.seq_lens):
        slots = runner.req_to_token_pool.req_to_token[request, :length].cpu()
        offsets = torch.arange(len(slots)) % runner.page_size
        pages = slots[torch.arange(len(slots)) - offsets] // runner.page_size
        assert (slots == pages * runner.page_size + offsets).all(), "a page is scattered"

def register():
    target = "sglang.srt.model_executor.model_runner.ModelRunner.forward"
    HookRegistry.register(target, require_whole_pages, HookType.BEFORE)
"""
WRONG_PLUGIN = """
def register():
    from dataclasses import replace
    from vllm_mpk.ops import attention

    attend = attention.attend
    attention.attend = lambda *x: attend(*x[:4], replace(x[4], scale=-x[4].scale))
"""


def install_plugin(folder, source):
    (folder / "other.py").write_text(source)
    (info := folder / "other-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nother = other:register\n")


def prepare(model, folder, flags):
    """Returns the command and its variables."""
    command = [*SGLANG, "--model-path", save(model, folder / "model"), *f"{SMALL} {flags}".split()]
    if not ON_GPU:
        # Without a GPU, SGLang imports this kernel from vLLM, and then never calls it.
        (package := folder / "vllm").mkdir(exist_ok=True)
        (package / "_custom_ops.py").write_text("rotary_embedding = None\n")
    # Otherwise /health decodes a token, which would be counted.
    quiet = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    return command, {"PYTHONPATH": path_with(folder), **quiet}


@contextmanager
def serve(model, folder, flags=MPK, **more):
    command, variables = prepare(model, folder, flags)
    with serving(command, **variables, **more) as client:
        client.headers["Authorization"] = "Bearer secret"
        yield client


def refusal(model, folder, flags):
    command, variables = prepare(model, folder, flags)
    env = {**PLAIN, **variables}
    done = run([*command, "--host", "127.0.0.1"], env=env, start_new_session=True)
    assert done.returncode
    return done.stderr


def generate(server, token_lists, tokens, **options):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    request = {"input_ids": token_lists, "sampling_params": sampling, **options}
    return server.post("/generate", json=request).raise_for_status().json()


def matching(server, model, token_lists, tokens=4):
    """Requires every step's log-probabilities to match. Returns what the steps counted as."""

    def decode(token_lists, tokens):
        vocabulary = list(range(model.config.vocab_size))
        options = {"return_logprob": True, "token_ids_logprob": vocabulary}
        replies = generate(server, token_lists, tokens, **options)
        steps = [x for reply in replies for x in reply["meta_info"]["output_token_ids_logprobs"]]
        return replies, torch.tensor([[entry[0] for entry in step] for step in steps])

    with counting(status, server) as counts:
        replies, ours = decode(token_lists, tokens)
    prefixes = [
        prompt + reply["output_ids"][:end]
        for prompt, reply in zip(token_lists, replies, strict=True)
        for end in range(tokens)
    ]
    exact = torch.stack([model(torch.tensor([x])).logits[0, -1] for x in prefixes])
    stock = None
    if ON_GPU:  # one token from a prompt is a prefill, so stock makes it, from its own KV
        server.post("/flush_cache?timeout=30", headers=ADMIN).raise_for_status()
        stock = centred(decode(prefixes, 1)[1])
    assert error_ratio(centred(ours), centred(exact), stock) <= 1
    return counts


def centred(logits):
    return logits - logits.mean(-1, keepdim=True)


@pytest.fixture(scope="class")
def model():
    return make_model("qwen3")


@pytest.fixture(scope="class")
def server(model, tmp_path_factory):
    flags = f"{MPK} --api-key secret --admin-api-key admin --enable-return-hidden-states"
    with serve(model, tmp_path_factory.mktemp("sglang"), flags, **{forking.VARIABLE: ""}) as client:
        yield client


class TestOneServer:
    def test_the_start_up_check_passed(self, server):
        found = status(server)
        assert found["backend"] == ("cuda" if ON_GPU else "reference")
        assert 0 <= found["program"]["self_check"]["logits"] < 0.05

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

    def test_the_routes_need_the_key_and_a_plain_body(self, server):
        assert server.get("/v1/mpk/status", headers={"Authorization": ""}).status_code == 401
        assert switch(server, "no").status_code == 400

    def test_a_conditional_flip_yields_to_a_roll_back(self, server):
        def flip_if(enabled, count):
            return server.post("/v1/mpk/enable", json={"enabled": enabled, "if_flips": [count]})

        seen = status(server)["flips"]
        borrowed = flip_if(False, seen).raise_for_status().json()
        assert (borrowed["enabled"], borrowed["configured"]) == (False, True)
        switch(server, False).raise_for_status()
        assert flip_if(True, seen + 1).status_code == 409 and not status(server)["enabled"]
        switch(server, True).raise_for_status()

    def test_a_foreign_page_cannot_flip_the_switch_by_any_route(self, server):
        page = {"Origin": "https://foreign.example"}
        assert (
            server.post("/v1/mpk/enable", json={"enabled": False}, headers=page).status_code == 403
        )
        change = {"server_args": {"mpk_enabled": 0}}
        assert server.post("/set_internal_state", json=change, headers=ADMIN).json() == [False]
        assert status(server)["enabled"]

    def test_sglangs_own_state_can_still_be_set(self, server):
        change = {"server_args": {"max_running_requests_cap": 40}}
        assert server.post("/set_internal_state", json=change, headers=ADMIN).json() == [True]

    def test_a_large_batch_runs_on_stock(self, server):
        with counting(status, server) as counts:
            generate(server, prompts(*[3] * 33), 8)
        assert counts["batch_size"] >= 33

    def test_hidden_states_come_from_the_megakernel(self, server, model):
        (prompt,) = prompts(5)
        with counting(status, server) as counts:
            (reply,) = generate(server, [prompt], 3, return_hidden_states=True)
        ours = torch.tensor(reply["meta_info"]["hidden_states"][1:])
        exact = model.model(torch.tensor([prompt + reply["output_ids"][:2]])).last_hidden_state
        assert counts.keys() == {"tokens"}
        assert (rms(ours - exact[0, -2:]) < (0.05 if ON_GPU else 1e-4) * rms(ours)).all()

    def test_ab_runs_unchanged(self, server, tmp_path):
        flags = "--api-key secret --concurrency 2 --rounds 4 --input-len 8 --output-len 6 --out ab"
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
    install_plugin(tmp_path, PAGING_PLUGIN)  # FlashAttention reads only a page's first slot
    flags = "--disable-hybrid-swa-memory --page-size 16 --enable-mixed-chunk"
    model, flags = FAMILIES[name](), f"{MPK} {flags} --chunked-prefill-size 32"
    with serve(model, tmp_path, flags) as server:
        assert matching(server, model, prompts(3, 90), 8).keys() == {"tokens"}
        with counting(status, server) as counts:  # SGLang mixes no step with log-probabilities
            generate(server, prompts(3, 90, seed=1), 8)
    assert counts.keys() == {"tokens", "mixed"}


def test_it_starts_with_a_float32_rope_table_as_on_a_gpu(tmp_path):
    flags = f"{MPK} --dtype bfloat16 --tokenizer-worker-num 2 --skip-server-warmup"
    with serve(make_model("qwen2"), tmp_path, flags, SGLANG_ROPE_CACHE_FP32="1") as server:
        generate(server, prompts(5), 3)
        assert all(status(server)["tokens"] for _ in range(8))


def test_an_unsupported_flag_stops_start_up_by_name(tmp_path):
    log = refusal(make_model(), tmp_path, f"{MPK} --enable-fp32-lm-head")
    assert "a float32 head (--enable-fp32-lm-head) is not supported in SGLang" in log
    assert "To serve on stock SGLang instead, add --mpk-fallback" in log


def test_with_the_fallback_a_wrong_kernel_is_declined_and_stock_serves(tmp_path):
    install_plugin(tmp_path, WRONG_PLUGIN)
    with serve(model := make_model(), tmp_path, f"{MPK} --mpk-fallback") as server:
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


def test_an_untested_release_is_refused_by_name():
    prelude = "from vllm_mpk.engines.sglang import plugin; plugin.TESTED = ('0.9',)"
    assert "is untested (tested: 0.9)" in parsed(MPK, prelude).stderr
    assert parsed(f"{MPK} --mpk-fallback", prelude).stdout == "False False\n"
