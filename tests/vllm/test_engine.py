"""Real vLLM with the plugin: the megakernel where there is a GPU, else the reference executor."""

import pytest
import torch
from engines import FEW, LARGEST_STEP, ON_GPU, SMALL_ENGINE, logits_of, prompts, running, save
from models import FAMILIES, SPLIT_FROM, make_model, with_negative_logits
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.runtime.tunings import store_tuning

LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
VARIANTS = {
    "qwen3": {"head_dim": 128, "rope_parameters": {"rope_theta": 1e4, **YARN}},
    "qwen2": {"vocab_size": 1001, "rope_parameters": {"rope_theta": 1e4, **YARN}},
    "llama": {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 1e4, **LLAMA3}},
}


class RecordedOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append(operator)
        return operator(*args, **kwargs or {})


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save(make_model("qwen3"), tmp_path_factory.mktemp("qwen3"))


@pytest.mark.smoke
@pytest.mark.every_release
@pytest.mark.parametrize("family", FAMILIES)
def test_families_match(family, tmp_path):
    model = make_model(family, max_position_embeddings=2048, **VARIANTS[family])
    with running(save(model, tmp_path), **FEW) as engine:
        requests = engine.generate(prompts(39, 62, 5), 6)
        requests += engine.generate(prompts(SPLIT_FROM - 2, 1500, seed=1), 6)
        status = engine.status()
        assert status["backend"] == ("cuda" if ON_GPU else "reference")
        assert status["tokens"] + status["fallbacks"].get("mixed", 0) == 5 * 5
        assert status["tokens"] >= 20 and status["launches"] >= 10
        assert engine.error(requests) <= 1


def test_the_rows_that_vllm_pads_a_vocabulary_with_never_win(tmp_path):
    from vllm import SamplingParams

    path = save(with_negative_logits(make_model(vocab_size=1001)), tmp_path)
    with running(path, max_model_len=64, **FEW) as engine:
        sampling = [SamplingParams(temperature=x, seed=0, max_tokens=4) for x in (0, 1)]
        requests = engine.llm.generate([{"prompt_token_ids": [5]}] * 2, sampling, use_tqdm=False)
        assert [list(request.outputs[0].token_ids) for request in requests] == [[1000] * 4] * 2
        assert engine.status()["bursts"]


def test_a_tuning_stored_from_transformers_is_the_engines(tmp_path, monkeypatch):
    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path))
    model = make_model("qwen2", "cuda" if ON_GPU else "cpu", vocab_size=1001)  # vLLM pads that
    changes = {"min_span": 512, "tile_rows": 32, "fused_norms": False}
    store_tuning(trace_causal_lm(model), Tuning(lookahead_stages=0, **changes))
    with running(save(model, tmp_path / "model"), **FEW) as engine:
        assert engine.status()["program"]["tuning"] == changes
        assert engine.error(engine.generate(prompts(9, 700), 3)) <= 1


@pytest.mark.every_release
class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, checkpoint):
        with running(checkpoint) as engine:
            yield engine

    def test_every_batch_row_matches(self, engine):
        for rows in (1, 2, 3, 8, 9, 16, 17, 32):
            with engine.counting() as counts:
                requests = engine.generate(prompts(*[3 + i * 7 % 23 for i in range(rows)]), 3)
            assert counts == {"tokens": 2 * rows}
            assert engine.error(requests) <= 1

    def test_a_batch_past_the_limit_runs_on_stock(self, engine):
        with engine.counting() as counts:
            requests = engine.generate(prompts(*[4] * 33), 3)
        assert counts == {"batch_size": 2 * 33}
        assert engine.error(requests) <= 1

    def test_the_status_counts_tasks_by_how_they_were_dispatched(self, engine):
        def added(token_lists):
            before = engine.status()["tasks"]
            requests = engine.generate(token_lists, 2)
            after = engine.status()["tasks"]
            assert engine.error(requests) <= 1
            return {kind: after[kind] - before[kind] for kind in after}

        long, middling, short = prompts(2000, 380, 5, seed=3)
        assert added([short]) == {"static": engine.status()["program"]["tasks"], "dynamic": 0}
        engine.generate([long], 1)  # once it is cached, the rows below start in one step
        assert added([long] * 9 + [middling, short])["dynamic"] > 0

    def test_the_check_can_fail(self, engine):
        requests = engine.generate(prompts(39), 3)
        requests[0].prompt_token_ids[20] ^= 1
        assert engine.error(requests) > 1

    def test_the_switch_acts_on_requests_in_flight(self, engine):
        from vllm import SamplingParams

        core = engine.llm.llm_engine
        sampling = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=-1)
        core.add_request("flipped", {"prompt_token_ids": prompts(20)[0]}, sampling)
        with engine.counting() as counts:
            steps = 0
            while core.has_unfinished_requests():
                assert engine.enable(steps % 4 < 2)["enabled"] == (steps % 4 < 2)
                outputs, steps = core.step(), steps + 1
        engine.enable(True)
        assert min(counts["tokens"], counts["disabled"]) >= 4 and sum(counts.values()) == 11
        assert engine.error(outputs) <= 1

    def test_the_switch_takes_only_a_bool(self, engine):
        with pytest.raises(Exception, match="True or False"):
            engine.enable("false")
        assert engine.status()["enabled"]

    def test_a_mixed_step_runs_on_stock(self, engine):
        from vllm import SamplingParams

        core = engine.llm.llm_engine
        sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=-1)
        finished = {}
        with engine.counting() as counts:
            for name, prompt in zip("ab", prompts(10, 30, seed=2), strict=True):
                core.add_request(name, {"prompt_token_ids": prompt}, sampling)
                core.step(), core.step()
            while core.has_unfinished_requests():
                finished.update({output.request_id: output for output in core.step()})
        assert counts == {"tokens": 13, "mixed": 1}
        assert engine.error(finished.values()) <= 1

    def test_the_engines_sampler_honours_settings(self, engine):
        from vllm import SamplingParams

        def run(enabled, **settings):
            engine.enable(enabled)
            sampling = SamplingParams(max_tokens=4, ignore_eos=True, **settings)
            request = engine.llm.generate({"prompt_token_ids": [5, 6, 7]}, sampling, use_tqdm=False)
            return list(request[0].outputs[0].token_ids)

        with engine.counting() as counts:
            assert run(True, temperature=0, logit_bias={77: 100}) == [77] * 4
            assert run(True, seed=1) == run(True, seed=1) != run(True, seed=2)
        assert counts == {"tokens": 12}


@pytest.mark.parametrize(
    ("layout", "block_size"),
    [
        ("LBHNC", 16),
        ("LBHNC", 128),
        *(
            pytest.param(layout, block_size, marks=pytest.mark.gpu)
            for layout, block_size in zip(LAYOUTS[1:], [16, 32, 64, 16, 64], strict=True)
        ),
    ],
)
def test_stock_reads_the_kv_that_the_megakernel_wrote(checkpoint, layout, block_size, monkeypatch):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    with running(checkpoint, block_size=block_size) as engine:
        with engine.counting() as counts:
            (first,) = engine.generate(prompts(block_size - 6), 12)
        assert counts == {"tokens": 11}
        engine.enable(False)
        (second,) = engine.generate([first.prompt_token_ids + first.outputs[0].token_ids], 2)
        assert second.num_cached_tokens == block_size
        assert engine.llm.llm_engine.vllm_config.cache_config.kv_cache_layout == layout
        assert engine.error([first, second]) <= 1


@pytest.mark.every_release
def test_one_kv_head_matches(tmp_path):
    """Each half of its key is then a run of columns, as a whole head is."""
    path = save(make_model("llama", num_key_value_heads=1), tmp_path)
    with running(path, max_model_len=64, **FEW) as engine:
        with engine.counting() as counts:
            requests = engine.generate(prompts(39), 4)
        assert counts == {"tokens": 3} and engine.error(requests) <= 1


@pytest.mark.every_release
@pytest.mark.skipif(ON_GPU, reason="it is about vLLM's CPU platform")
def test_bf16_matches_on_a_cpu_with_amx(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    with running(checkpoint, dtype="bfloat16") as engine:
        with engine.counting() as counts:
            requests = engine.generate(prompts(9), 3)
        assert counts == {"tokens": 2} and engine.error(requests) <= 1


@pytest.mark.every_release
def test_preempted_requests_match(checkpoint):
    options = {"block_size": 16, "num_gpu_blocks_override": 9, "max_model_len": 64}
    with running(checkpoint, disable_log_stats=False, **options) as engine:
        with engine.counting() as counts:
            requests = engine.generate(prompts(28, 29, 30, 31), 10)
        metrics = {metric.name: metric for metric in engine.llm.get_metrics()}
        assert metrics["vllm:num_preemptions"].value > 0 and counts["tokens"] > 20
        assert engine.error(requests) <= 1


@pytest.mark.alone
@pytest.mark.gpu
def test_default_cache_sizing_and_compilation_match(checkpoint):
    defaults = dict.fromkeys(SMALL_ENGINE.keys() - {"logprobs_mode", "max_logprobs"})
    with running(checkpoint, has_defaults=True, **defaults) as engine:
        config = engine.llm.llm_engine.vllm_config
        assert config.cache_config.enable_extensible_kv_cache
        assert config.scheduler_config.async_scheduling
        program = engine.status()["program"]
        assert len(program["routing"]["timings"]) > 7 and program["max_tokens"] == LARGEST_STEP
        assert all(program["prefill"]["routing"][kind] for kind in ("lone", "crowded"))
        with engine.counting() as counts:
            requests = engine.generate(prompts(39, 1200, 70), 8)
        assert counts["tokens"] + counts.get("slower", 0) == 21
        engine.enable(False)  # The allowance comes from stock's own steps with prompts.
        assert engine.error(requests) <= 1


@pytest.mark.every_release
def test_a_float32_head_gives_float32_logits(checkpoint):
    wide = {"dtype": "bfloat16", "hf_overrides": {"head_dtype": "float32"}}
    with running(checkpoint, max_model_len=64, **FEW, **wide) as engine:
        with engine.counting() as counts:
            requests = engine.generate(prompts(9, 20), 4)
        assert counts == {"tokens": 6} and engine.error(requests) <= 1
        decoded = logits_of(requests[0])[1:]
        assert (decoded != decoded.bfloat16()).float().mean() > 0.99
        engine.llm.generate({"prompt_token_ids": [5, 6]}, use_tqdm=False)
        assert not engine.status()["bursts"]  # The kernel's sampler would see rounded logits.


def test_a_step_left_to_stock_gives_the_device_no_more_work(checkpoint, monkeypatch):
    from vllm_mpk.serving.start_up import compiling

    def operators():
        batch = prompts(*[3] * 33)
        with running(checkpoint) as engine:
            for _ in range(4):  # vLLM rotates staging buffers, and grows each on first use
                engine.generate(batch, 3)
            with engine.counting() as counts, RecordedOperators() as run:
                engine.generate(batch, 3)
        assert counts == {"batch_size": 66}
        return run.calls

    with_megakernel = operators()
    monkeypatch.setattr(compiling, "compile_step", lambda *_: None)  # Nothing then takes over.
    assert len(with_megakernel) > 100 and with_megakernel == operators()


@pytest.mark.parametrize("layerwise", [True, False])
def test_only_a_layerwise_kv_connector_keeps_steps_on_stock(checkpoint, layerwise):
    connector = {
        "kv_connector": "IdleConnector",
        "kv_connector_module_path": "extensions",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"layerwise": layerwise},
    }
    with running(checkpoint, kv_transfer_config=connector) as engine:
        with engine.counting() as counts:
            requests = engine.generate(prompts(9), 4)
        assert counts == {"kv_connector" if layerwise else "tokens": 3}
        assert engine.error(requests) <= 1


@pytest.mark.every_release
def test_the_callers_scheduler_and_config_are_kept(checkpoint):
    from extensions import CountingScheduler

    mpk = {"scheduler_cls": CountingScheduler, "additional_config": {"mine": 1}}
    with running(checkpoint, mpk, async_scheduling=False) as engine:
        assert engine.llm.llm_engine.vllm_config.additional_config["mine"] == 1
        requests = engine.generate(prompts(9), 4)
        assert CountingScheduler.steps >= 4 and engine.status()["tokens"] == 3
        assert engine.error(requests) <= 1
