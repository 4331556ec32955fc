"""Real engines with several workers: on the CPU, on a node with enough GPUs, or two on one GPU."""

import re
from contextlib import contextmanager, nullcontext

import forking
import four_bit_engines
import lora_engines
import pytest
import torch
import zmq
from bursts import ON_VLLMS_SAMPLER
from drafters import save_pair
from engines import ON_GPU, prompts, running, save
from fp8_engines import assert_matches, dense_and_experts, unrounded_activations, write
from hybrids import OPTIONS as HYBRID_OPTIONS
from hybrids import make_counting, needs_hybrids, with_mtp
from models import make_model, make_other
from servers import VLLM_MPK, path_with, serving, status

from vllm_mpk.engines.vllm import releases
from vllm_mpk.runtime.decoder import REFERENCE_SMS
from vllm_mpk.targets.gpus import Gpu

pytestmark = pytest.mark.slow
every_release = pytest.mark.every_release
KEPT = []  # collecting a context along with the sockets that vLLM leaves open would block forever
SHARING_A_GPU = {
    "worker_extension_cls": "sharing_a_gpu.Extension",
    "distributed_executor_backend": "mp",
    "enforce_eager": True,
}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    def keeping(context, *args, create=zmq.Context.__init__, **kwargs):
        KEPT.append(context)
        create(context, *args, **kwargs)

    monkeypatch.setattr(zmq.Context, "__init__", keeping)
    monkeypatch.setenv("PYTHONPATH", path_with())
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # On a GPU, they cannot be forked.


@contextmanager
def parallel(path, ranks=1, stages=1, mpk=None, **options):
    if ON_GPU and torch.cuda.device_count() < ranks * stages:
        if ranks * stages > 2 or options:
            pytest.skip(f"needs {ranks * stages} GPUs")
        options = SHARING_A_GPU
    sizes = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages}
    with running(path, {"max_burst": 4, **(mpk or {})}, **sizes, **options) as engine:
        yield engine


def statuses(engine):
    return engine.llm.collective_rpc("mpk_status")


def assert_matches_and_all_agree(engine):
    with engine.counting() as counts:
        requests = engine.generate(prompts(30, 7), 4)
    assert counts["tokens"] + counts.get("mixed", 0) == 6 and counts["tokens"] >= 4
    assert engine.error(requests) <= 1
    keys = ("enabled", "tokens", "launches", "bursts", "fallbacks")
    first, *others = ({key: each[key] for key in keys} for each in statuses(engine))
    assert others and all(each == first for each in others)


def decode(engine, **settings):
    from vllm import SamplingParams

    engine.llm.reset_prefix_cache()
    sampling = SamplingParams(max_tokens=10, ignore_eos=True, **settings)
    (request,) = engine.llm.generate({"prompt_token_ids": prompts(20)[0]}, sampling)
    return request.outputs[0].token_ids


@pytest.mark.smoke
@every_release
def test_two_ranks_match_burst_and_flip_together(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv(forking.VARIABLE, "")  # These workers inherit nothing from this process.
    for margin in ("OVERLAPPED_MARGIN", "SERIAL_MARGIN"):  # a shared GPU is too slow to need bursts
        monkeypatch.setattr(f"vllm_mpk.serving.path_choice.{margin}", 1000)
    with parallel(save(make_model("qwen3"), tmp_path), ranks=2) as engine:
        assert "never across real GPUs" in "".join(capfd.readouterr())
        stepped = decode(engine, temperature=0, **ON_VLLMS_SAMPLER)
        assert decode(engine, temperature=0) == stepped
        assert len(decode(engine, temperature=1, top_k=50)) == 10  # every rank draws a seed
        assert max(engine.status()["bursts"]) > 1
        engine.enable(False)
        with engine.counting() as counts:
            on_stock = decode(engine, temperature=0)
        assert counts == {"disabled": 9} and (ON_GPU or on_stock == stepped)
        engine.enable(True)
        assert_matches_and_all_agree(engine)


@pytest.mark.cpu
@pytest.mark.skipif(ON_GPU or releases.series() < releases.FIRST_PREFILLING, reason="it is untried")
def test_two_ranks_take_steps_with_prompt_tokens(tmp_path):
    with parallel(save(make_model("qwen3"), tmp_path), ranks=2, mpk={"prefill": True}) as engine:
        requests = engine.generate(prompts(20, 7), 3)
        assert [each["prompt_tokens"] for each in statuses(engine)] == [27, 27]
        assert engine.error(requests) <= 1


@pytest.mark.cpu
def test_two_ranks_share_out_the_sinks_and_add_the_experts_bias_once(tmp_path):
    with parallel(save(make_other("gpt_oss", fresh_class=True), tmp_path), ranks=2) as engine:
        assert_matches_and_all_agree(engine)


@pytest.mark.parametrize(
    "family", [pytest.param("qwen3", marks=[every_release, pytest.mark.smoke]), "llama"]
)
def test_two_stages_match_without_bursts(family, tmp_path):
    with parallel(save(make_model(family), tmp_path), stages=2) as engine:
        assert_matches_and_all_agree(engine)
        assert decode(engine, temperature=0) == decode(engine, temperature=0, **ON_VLLMS_SAMPLER)
        checks = [set(each["program"]["self_check"]) for each in statuses(engine)]
        assert checks == [{"hidden", "kv"}, {"logits", "kv"}]
        assert not engine.status()["bursts"]
        sms = Gpu.of(torch.cuda.get_device_properties(0)).sms if ON_GPU else REFERENCE_SMS
        assert [each["program"]["sms"] for each in statuses(engine)] == [sms - 2] * 2


@pytest.mark.parametrize(("ranks", "stages"), [(2, 1), (1, 2)])
def test_all_workers_time_both_paths_together_and_route_alike(ranks, stages, tmp_path, monkeypatch):
    # On a CPU the workers are forked, and so inherit these.
    monkeypatch.setattr("vllm_mpk.runtime.decoder.Decoder.is_timed", True)
    monkeypatch.setattr("vllm_mpk.serving.path_timing.CONTEXTS", (16,))
    monkeypatch.setattr("vllm_mpk.serving.path_timing.BATCH_SIZES", (1, 2))
    with parallel(save(make_model("qwen3"), tmp_path), ranks, stages, {"force": False}) as engine:
        assert engine.error(engine.generate(prompts(30, 7), 4)) <= 1
        first, second = statuses(engine)
        assert (
            first["program"]["routing"]["timings"] == second["program"]["routing"]["timings"] != []
        )
        assert (first["tokens"], first["fallbacks"]) == (second["tokens"], second["fallbacks"])
        assert first["tokens"] + sum(first["fallbacks"].values()) == 6


@pytest.mark.cpu
def test_fused_checkpoint_projections_match_on_two_ranks(tmp_path):
    with parallel(save(make_other("phi3"), tmp_path), ranks=2) as engine:
        assert_matches_and_all_agree(engine)


def test_ranks_that_share_a_kv_head_match_in_two_stages(tmp_path):
    model = make_model("llama", num_key_value_heads=1, attention_bias=True, mlp_bias=True)
    with parallel(save(model, tmp_path), ranks=2, stages=2) as engine:
        assert_matches_and_all_agree(engine)


@pytest.mark.skipif(ON_GPU, reason="in bf16 a near tie could choose other experts")
def test_a_mixture_matches_on_two_ranks(tmp_path):
    with parallel(save(make_other("qwen2_moe"), tmp_path), ranks=2) as engine:
        assert_matches_and_all_agree(engine)


@pytest.mark.parametrize("form", ["fp8-block", pytest.param("online", marks=pytest.mark.cpu)])
def test_sharded_fp8_weights_and_scales_match_on_two_ranks(form, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")
    model = dense_and_experts(num_key_value_heads=4)
    path, options, truth = write(model, tmp_path, form)
    # On a CPU the workers are forked, and so inherit this.
    unrounded = nullcontext() if ON_GPU else unrounded_activations()
    with unrounded, parallel(path, ranks=2, **options) as engine:
        assert_matches(engine, truth)


@pytest.mark.cpu
@pytest.mark.parametrize("form", ["awq-64", "nvfp4-modelopt"])
def test_sharded_4_bit_weights_and_a_packed_head_match_on_two_ranks(form, tmp_path):
    path, _, truth = four_bit_engines.write(dense_and_experts(), tmp_path, form)
    packs = form == "awq-64"
    options = {"dtype": "bfloat16"} if packs else {}
    with parallel(path, ranks=2, mpk={"pack_weights": packs}, **options) as engine:
        four_bit_engines.assert_matches(engine, truth)
        assert all(each["program"]["copied_bytes"] for each in statuses(engine))


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [4, 8])
def test_more_ranks_match(ranks, tmp_path):
    model = make_model("qwen3", num_attention_heads=8, num_key_value_heads=4)
    with parallel(save(model, tmp_path), ranks) as engine:
        assert_matches_and_all_agree(engine)


def test_if_one_rank_fails_its_check_all_serve_on_stock(tmp_path):
    options = {"worker_extension_cls": "one_wrong_rank.Extension", "mpk": {"fallback": True}}
    with parallel(save(make_model("qwen3"), tmp_path), ranks=2, **options) as engine:
        for each in statuses(engine):
            assert each["declined"].startswith("on rank 1, the start-up check failed")
        with engine.counting() as counts:
            requests = engine.generate(prompts(20), 4)
        assert counts == {"unsupported": 3} and engine.error(requests) <= 1


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 4, reason="needs 4 GPUs")
def test_two_engines_of_two_ranks_serve_until_a_rank_stalls(tmp_path):
    path = save(make_model("qwen3", dtype=torch.bfloat16), tmp_path / "model")
    flags = (
        "-tp 2 -dp 2 --api-server-count 1 --max-model-len 128 --kv-cache-memory-bytes 50000000 "
        "-cc.mode=0 --mpk-force --no-mpk-prefill --worker-extension-cls extensions.Saboteur"
    )
    request = {"prompt": [5, 6, 7], "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    variables = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "1000",
        "VLLM_CPU_SIM_MULTI_NUMA": "1",
    }
    with (
        (tmp_path / "log").open("w") as log,
        serving([*VLLM_MPK, "serve", path, *flags.split()], log, **variables) as client,
    ):

        def complete(engine):
            headers = {"X-data-parallel-rank": str(engine)}
            return client.post("/v1/completions", json=request, headers=headers)

        first, second = (complete(engine).json()["choices"][0]["text"] for engine in (0, 1))
        assert first == second and [x["tokens"] for x in status(client)["engines"]] == [5, 5]
        stalled = client.post("/collective_rpc", json={"method": "stall_rank_1"}).json()
        assert stalled["results"] and all(990 < x["seconds"] < 1000 for x in stalled["results"])
        assert complete(0).is_server_error
    named = r"KernelTimeoutError: .* of rank 0 waited for rank 1 to start the step"
    assert re.search(named, (tmp_path / "log").read_text())


def test_two_ranks_take_a_drafter(tmp_path):
    from speculation import assert_as_stock, assert_partly_accepted, in_rounds, verified

    pair = save_pair("eagle3", tmp_path)
    options = {"speculative_config": pair.config(3), "disable_log_stats": False}
    with parallel(pair.target, ranks=2, **options) as engine:
        for path in (verified, in_rounds):
            assert_partly_accepted(assert_as_stock(engine, path, prompts(13), max_tokens=12))


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_two_ranks_draft_as_stock(method, tmp_path):
    from round_comparison import assert_drafts_as_stock, stock

    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    with stock(save_pair(method, tmp_path), tensor_parallel_size=2) as engine:
        assert_drafts_as_stock(engine)


@needs_hybrids
@pytest.mark.cpu
def test_two_ranks_share_out_the_recurrent_state_and_draft_by_mtp(tmp_path):
    pair = with_mtp(save(make_counting(hidden_size=256), tmp_path), hidden_size=256)
    with parallel(pair.target, 2, speculative_config=pair.config(2), **HYBRID_OPTIONS) as engine:
        assert engine.error(engine.generate(prompts(30, 7), 6)) <= 1
        assert decode(engine, temperature=0) == decode(engine, temperature=0, **ON_VLLMS_SAMPLER)
        first, second = statuses(engine)
    assert first["bursts"] == second["bursts"] != {} and first["fallbacks"].keys() <= {"mixed"}


@lora_engines.takes_adapters
@pytest.mark.cpu
def test_ranks_and_stages_read_their_own_parts_of_adapters(tmp_path):
    model = make_model("qwen3")
    base = lora_engines.Adapter(None, save(model, tmp_path))
    first, second = (lora_engines.adapter_for(model, tmp_path, number) for number in (1, 2))
    with parallel(base.merged, 2, 2, lora_engines.ON, **lora_engines.LORA) as engine:
        batch = [first, base, second]
        requests, counts = lora_engines.decode(engine, batch)
        assert counts["tokens"] + counts.get("mixed", 0) == 9 and counts["tokens"] >= 6
        assert all(status["lora_launches"] for status in statuses(engine))
        for request, adapter in zip(requests, batch, strict=True):
            assert lora_engines.error(engine, request, adapter) <= 1
