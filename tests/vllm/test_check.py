"""`vllm-mpk check` and `vllm-mpk build`, which get a configuration and nothing else."""

import json
from pathlib import Path

import pytest
import torch
from engines import ON_GPU, inspect_models_in_this_process, prompts, running, save
from models import FAMILIES, MIXTURES, OTHERS, SMALL, make_model, make_other
from packaging.version import Version
from servers import PLAIN, VLLM_MPK, run
from transformers import AutoConfig

from vllm_mpk.compiler import compile_programs
from vllm_mpk.compiler.program import check_together
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.engines.vllm import releases
from vllm_mpk.runtime.build import build_all, count_kernels
from vllm_mpk.runtime.tunings import load_tuning, store_tuning
from vllm_mpk.targets.gpus import KNOWN, PRETEND, Gpu

QWEN3_8B = str(Path(__file__).parents[2] / "benchmarks/models/qwen3-8b")
H100 = KNOWN["h100"]
THIS_GPU = Gpu.at(torch.device("cuda", 0)) if ON_GPU else KNOWN["h100"]
USUAL = ["prefill", "mixed", "batch_size", "slower"]
SHALLOW = "--hf-overrides " + json.dumps(
    {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}, separators=(",", ":")
)
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GLM = {"n_routed_experts": 8, "moe_intermediate_size": 64, "num_experts_per_tok": 2}
LAYERWISE = {
    "kv_connector": "IdleConnector",
    "kv_connector_module_path": "extensions",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"layerwise": True},
}


def config_only(folder, family="qwen3", **overrides):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    options = {"dtype": "bfloat16", "architectures": [CLASSES[family]], **SMALL, **overrides}
    AutoConfig.for_model(family, **options).save_pretrained(folder)
    return str(folder)


@pytest.mark.every_release
@pytest.mark.skipif(ON_GPU, reason="it needs vLLM on its CPU platform, as the command has it")
class TestDryRun:
    @staticmethod
    def of(model, flags="", gpu=H100):
        from vllm_mpk.engines.vllm.offline.dry_run import dry_run

        inspect_models_in_this_process()
        return dry_run([model, *(flags.split() if isinstance(flags, str) else flags)], gpu)

    @pytest.mark.smoke
    @pytest.mark.parametrize("family", [*FAMILIES, "mistral"])
    def test_the_operators_decide_and_not_the_name(self, family, tmp_path):
        result = self.of(config_only(tmp_path, family, sliding_window=None), "--max-num-seqs 256")
        assert result.causes == [] and list(result.fallbacks) == USUAL
        assert result.weight_bytes == 2 * 256 * (2 * (512 + 256 + 3 * 512) + 1024)

    @pytest.mark.parametrize("name", ["gemma2", "granite", "phi3"])
    def test_other_families_need_no_weights_either(self, name, tmp_path):
        assert self.of(config_only(tmp_path, name, **OTHERS[name])).causes == []

    def test_a_mixtures_floor_has_the_experts_of_one_row(self, tmp_path, monkeypatch):
        monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
        options = {**MOE, "shared_expert_intermediate_size": 128}
        result = self.of(config_only(tmp_path, "qwen2_moe", **options))
        layer = 512 + 256 + 4 + 2 * 3 * 64 + 1 + 3 * 128
        assert result.causes == [] and result.weight_bytes == 2 * 256 * (2 * layer + 1024)

    @pytest.mark.parametrize(
        ("family", "options", "flags", "causes"),
        [
            ("gpt2", {}, "", ["unknown operator"]),
            ("qwen3", {"head_dim": 32}, "", ["head size 32"]),
            ("qwen3_moe", MOE, "--enable-expert-parallel", ["expert parallelism"]),
            ("qwen3_moe", MOE, "-dp 2 --enable-lora", ["shards the experts", "LoRA with experts"]),
            ("glm4_moe", GLM, "", ["gate.weight has dtype torch.float32"]),
            ("qwen3", {}, "--dtype float32 --mpk-fallback", ["torch.float32"]),
            ("qwen3", {}, "--attention-backend FLASHINFER", ["back end FLASHINFER"]),
            (
                "qwen3",
                {"num_attention_heads": 16},
                "-tp 16 --kv-cache-dtype fp8_e5m2",
                ["ranks are more than 8", "KV cache"],
            ),
            ("qwen3", {}, "-tp 2 --disable-custom-all-reduce", ["--disable-custom-all-reduce"]),
            ("qwen3", {}, "-tp 2 --nnodes 2", ["across nodes"]),
            ("qwen3", {}, "-tp 2 --distributed-executor-backend external_launcher", ["executor"]),
        ],
    )
    def test_every_cause_is_named(self, family, options, flags, causes, tmp_path, monkeypatch):
        monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
        found = self.of(config_only(tmp_path, family, **options), flags).causes
        assert all(any(cause in text for text in found) for cause in causes), found

    @pytest.mark.parametrize(
        ("name", "off", "on"), [("NCCL_P2P_DISABLE", "1", "0"), ("NCCL_P2P_LEVEL", "LOC", "NVL")]
    )
    def test_only_ranks_need_peer_access(self, name, off, on, tmp_path, monkeypatch):
        model = config_only(tmp_path)
        monkeypatch.setenv(name, off)
        (cause,) = self.of(model, "-tp 2").causes
        assert cause.startswith(f"{name} rules out the peer access")
        assert not self.of(model, "-pp 2 --disable-custom-all-reduce").causes
        monkeypatch.setenv(name, on)
        assert not self.of(model, "-tp 2").causes

    @pytest.mark.parametrize(("flags", "sms"), [("-tp 2", 132), ("-pp 2", 130)])
    def test_stages_leave_room_for_the_pending_receive(self, flags, sms, tmp_path):
        assert {x.count("sms") for x in self.of(config_only(tmp_path), flags).programs} == {sms}

    def test_ranks_divide_the_floor_and_stages_do_not(self):
        alone, cut = (self.of(QWEN3_8B, f"{SHALLOW} {flags}") for flags in ("", "-tp 4 -pp 2"))
        assert cut.causes == [] and "pipeline parallelism" in cut.without_bursts[0]
        assert 4 * cut.weight_bytes == alone.weight_bytes
        assert 4 * cut.position_bytes == alone.position_bytes
        kinds = [(x.rank.index, bool(x.logits.size)) for x in cut.programs[::2]]
        assert kinds == [(0, False), (1, False), (0, True), (1, True)]

    def test_another_gpu_or_vllm_is_named(self, tmp_path, monkeypatch):
        (cause,) = self.of(
            config_only(tmp_path), gpu=H100._replace(name="T4", capability=(7, 5))
        ).causes
        assert "T4" in cause and "sm_75" in cause
        nightly = Version("{}.{}.9.dev1".format(*releases.series()))
        monkeypatch.setattr(releases, "installed", lambda: nightly)
        result = self.of(str(tmp_path))
        assert not result.causes and f"{nightly} is untested" in result.without_bursts[0]
        monkeypatch.setattr(releases, "installed", lambda: Version("0.25.1"))
        assert self.of(str(tmp_path)).causes == ["vLLM 0.25.1 is older than 0.26 (use vLLM 0.36)"]

    def test_a_float32_head_is_left_to_vllm_and_counted_in_the_floor(self, tmp_path):
        usual = self.of(config_only(tmp_path, vocab_size=1024))
        wide = self.of(config_only(tmp_path, vocab_size=1024, head_dtype="float32"))
        assert not wide.causes and "head_dtype of torch.float32" in wide.without_bursts[0]
        assert wide.weight_bytes == usual.weight_bytes

    def test_a_deployments_usual_flags_are_taken(self, tmp_path):
        (yaml := tmp_path / "serve.yaml").write_text("executor: mpk\nmax-num-seqs: 32\n")
        flags = (
            f"--config {yaml} --port 9 --api-key k --enable-lora --no-mpk-lora --mpk-force "
            "--enable-sleep-mode "
            "--attention-backend FLASH_ATTN --gpu-memory-utilization 0.9 --async-scheduling -dp 2"
        )
        result = self.of(config_only(tmp_path), flags)
        assert result.causes == [] and list(result.fallbacks) == ["prefill", "mixed", "lora"]

    def test_what_keeps_requests_out_of_bursts_is_named(self, tmp_path):
        defaults = {"repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": 0}
        (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
        result = self.of(config_only(tmp_path), ["--kv-transfer-config", json.dumps(LAYERWISE)])
        assert "kv_connector" in result.fallbacks
        assert "KV connector" in result.without_bursts[0] and "1.05" in result.without_bursts[1]
        named = [x.partition("default ")[2] for x in result.without_bursts if "default" in x]
        assert named == ["repetition_penalty of 1.05", "presence_penalty of 1.5"]


@pytest.mark.skipif(ON_GPU, reason="it needs vLLM on its CPU platform, as the command has it")
@pytest.mark.parametrize("name", [*OTHERS, *MIXTURES])
def test_every_family_compiles_for_ranks_and_stages(name, tmp_path, monkeypatch):
    from vllm.model_executor.models.transformers.fuser import get_fusers

    # vLLM caches these by class, so a second Phi-3 would get the first one's QKV split.
    get_fusers.cache_clear()
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
    make_other(name, fresh_class=True, dtype=torch.bfloat16).save_pretrained(tmp_path)
    of, gpu = TestDryRun().of, KNOWN["h100"]._replace(sms=6)
    result = of(str(tmp_path), "-tp 2 -pp 2", gpu)
    assert result.causes == []
    for first in (0, 1, 4, 5):
        check_together(result.programs[first : first + 3 : 2])


@pytest.mark.slow
class TestCheck:
    def test_a_supported_model_gets_its_floor(self):
        flags = "--json --gpu-memory-utilization 0.9 --no-mpk-wide"
        done = run([*VLLM_MPK, "check", QWEN3_8B, *flags.split()])
        report = json.loads(done.stdout)
        assert done.returncode == 0 and report["supported"] and report["gpu_assumed"] != ON_GPU
        rate = 3.23 * THIS_GPU.peak_bytes_per_second / KNOWN["h100"].peak_bytes_per_second
        assert report["floor_ms"] == pytest.approx(15.14 / rate, rel=0.01)
        assert report["floor_ms_per_1000_positions"] == pytest.approx(0.1475 / rate, rel=0.01)

    @pytest.mark.cpu
    def test_a_declined_one_exits_with_1(self, tmp_path):
        model = config_only(tmp_path / "[bold]", "llama", hidden_act="relu")
        done = run([*VLLM_MPK, "check", "--gpu", "H200", model], env={**PLAIN, "COLUMNS": "300"})
        assert done.returncode == 1 and all(x in done.stdout for x in (model, "H200", "aten.relu"))

    @pytest.mark.cpu
    @pytest.mark.parametrize(
        ("arguments", "cause"), [("{} --json", "config.json"), ("--json", "no model was named")]
    )
    def test_what_cannot_be_checked_exits_with_2(self, arguments, cause, tmp_path):
        done = run([*VLLM_MPK, "check", "--gpu", "h100", *arguments.format(tmp_path).split()])
        assert done.returncode == 2 and "Traceback" not in done.stderr
        assert cause in json.loads(done.stdout)["error"] and cause in done.stderr


@pytest.mark.slow
@pytest.mark.every_release
@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_a_built_cache_holds_the_kernels_that_an_engine_needs(family, tmp_path, monkeypatch):
    from vllm_mpk.frontend.transformers import trace_causal_lm

    monkeypatch.setenv("MPK_CACHE_DIR", cache := str(tmp_path / "cache"))
    model = make_model(family, dtype=torch.bfloat16)
    store_tuning(trace_causal_lm(model), Tuning(ring_stages=9), THIS_GPU)
    path = save(model, tmp_path / "model")
    command = [*VLLM_MPK, "build", path, "--no-mpk-wide", "--no-mpk-prefill"]
    variables = {**PLAIN, "MPK_CACHE_DIR": cache}
    if not THIS_GPU.is_pretended:  # Such a GPU has no name, so the command must find it.
        (name,) = (name for name, gpu in KNOWN.items() if gpu.name == THIS_GPU.name)
        command += ["--gpu", name]
        variables["CUDA_VISIBLE_DEVICES"] = ""
    done = run(command, env=variables)
    kernels = 12 if releases.series() >= releases.FIRST_ADJUSTING else 6
    assert f"{kernels} compiled, 0 already there" in done.stdout, done.stderr
    with running(path, {"penalties": True}, dtype="bfloat16") as engine:
        if ON_GPU:
            counts = engine.status()["program"]["kernels"]
            assert engine.error(engine.generate(prompts(9), 3)) <= 1
        else:
            (graph,) = engine.llm.collective_rpc(lambda worker: worker._decoder.graph)
            tuning = load_tuning(graph, H100)
            assert tuning.ring_stages == 9
            counts = count_kernels(build_all(compile_programs(graph, H100.sms, tuning)))
    assert counts == {"compiled": 0, "cached": kernels}


@pytest.mark.cpu
@pytest.mark.slow
def test_build_needs_to_know_the_gpu():
    done = run([*VLLM_MPK, "build", QWEN3_8B], env={**PLAIN, "CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 2 and "--gpu h100" in done.stderr


@pytest.mark.gpu
def test_the_table_agrees_with_the_card(monkeypatch):
    monkeypatch.delenv(PRETEND, raising=False)
    here = Gpu.of(torch.cuda.get_device_properties(0))
    (known,) = (gpu for gpu in KNOWN.values() if gpu.name == here.name)
    assert known[:3] == here[:3] and known.floor_ms(10**9) == pytest.approx(
        here.floor_ms(10**9), 0.03
    )
