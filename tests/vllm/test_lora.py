"""Requests with LoRA adapters in real engines, against transformers with merged weights."""

from functools import partial
from typing import NamedTuple

import hybrids
import pytest
import torch
from bursts import assert_greedy_for, bursting, drain, expecting_bursts
from emulator import emulating
from engines import (
    ON_GPU,
    as_inputs,
    inspect_models_in_this_process,
    logits_of,
    prompts,
    running,
    save,
)
from four_bit_engines import worker_of
from fp8_engines import unrounded_activations, write
from harness.adapters import PROJECTIONS
from lora_engines import (
    LORA,
    ON,
    Adapter,
    adapter_for,
    assert_matches,
    decode,
    error,
    exact_logits,
    takes_adapters,
)
from models import make_model, make_other, rms
from transformers import AutoModelForCausalLM
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_programs
from vllm_mpk.runtime.build import kernel_source
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.tunings import load_tuning
from vllm_mpk.serving import path_timing
from vllm_mpk.targets.gpus import KNOWN


class Served(NamedTuple):
    base: Adapter
    first: Adapter
    second: Adapter
    partial: Adapter  # It has a lower rank, and leaves out some slices and some projections.


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    model, folder = make_model("qwen3"), tmp_path_factory.mktemp("lora")
    return Served(
        Adapter(None, save(model, folder / "base")),
        adapter_for(model, folder, 1),
        adapter_for(model, folder, 2),
        adapter_for(model, folder, 3, rank=8, targets=("v_proj", "up_proj", "o_proj")),
    )


def declined(engine):
    return engine.status()["program"]["lora"]["declined"]


@takes_adapters
class TestAnEngineWithAdapters:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, served):
        with bursting(
            served.base.merged, overlapped=True, lora=True, prefill=not ON_GPU, **LORA
        ) as engine:
            assert not engine.llm.llm_engine.list_loras()  # The made-up ones are gone.
            yield engine

    def test_start_up_checks_them(self, engine):
        status = engine.status()["program"]["lora"]
        assert status["declined"] is None and max(status["self_check"].values()) < 0.1

    def test_each_row_has_its_own_adapter_or_none(self, engine, served):
        batch = [served.first, served.base, served.second, served.first]
        first, base, *_ = assert_matches(engine, batch)
        assert error(engine, first, served.first, truth=served.second) > 2
        assert error(engine, base, served.base, truth=served.first) > 2

    def test_adapters_may_evict_each_other_and_be_replaced_in_place(self, engine, served):
        assert_matches(engine, [served.first, served.second])
        assert_matches(engine, [served.partial, served.second])
        assert_matches(engine, [served.second, served.first])
        for adapter in (served.first, served.partial):
            same_id = partial(LoRARequest, "replaced", 9, adapter.request.lora_path)
            assert engine.llm.llm_engine.add_lora(same_id(load_inplace=True))
            assert_matches(engine, [adapter._replace(request=same_id()), served.base])
        assert engine.llm.llm_engine.remove_lora(9)
        assert_matches(engine, [served.first])

    def test_bursts_keep_each_adapter_while_requests_come_and_go(self, engine, served):
        """Three adapters wait for two slots, and rows move up as others end."""
        batch = [served.first, served.base, served.second, served.partial, served.first]
        lengths = (6, 30, 20, 25, 12)
        settings = [SamplingParams(temperature=0, ignore_eos=True, max_tokens=x) for x in lengths]
        inputs, adapters = as_inputs(prompts(5, 6, 7, 8, 9)), [x.request for x in batch]
        with expecting_bursts(engine), engine.counting() as counts:
            requests = engine.llm.generate(inputs, settings, lora_request=adapters, use_tqdm=False)
            drain(engine)
        assert counts.keys() <= {"tokens", "mixed", "lora"} and counts["tokens"] > 75
        for request, adapter in zip(requests, batch, strict=True):
            assert_greedy_for(adapter.merged, [request])

    def test_a_step_without_adapters_takes_the_kernels_of_a_server_without_lora(
        self, engine, served
    ):
        supervisor = worker_of(engine)._supervisor
        plain, adapted = supervisor.decoder, supervisor.adapted.decoder
        before = [x.tasks_run()["static"] for x in (plain, adapted)]
        assert_matches(engine, [served.base] * 2)
        after = [x.tasks_run()["static"] for x in (plain, adapted)]
        assert after[0] > before[0] and after[1] == before[1] and not plain.graph.adapters


@takes_adapters
@pytest.mark.cpu
def test_steps_with_adapters_are_routed_by_their_own_times(served, tmp_path, monkeypatch):
    from vllm_mpk.engines.vllm.worker.timed_steps import TimedSteps

    time_shape, slots = TimedSteps.time_shape, {}

    def made_up(steps, rows, context):
        """Stock wins a lone request without an adapter, and two requests with some."""
        time_shape(steps, rows, context)
        own = slots[len(slots)] = steps._runner.adapter_slots()
        return path_timing.Timing(rows, context, 1 + ((rows == 1) == (None in own)), 1.5)

    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Decoder, "is_timed", True)
    monkeypatch.setattr(path_timing, "CONTEXTS", (8,))
    monkeypatch.setattr(path_timing, "BUDGET_SECONDS", 1e6)
    monkeypatch.setattr(TimedSteps, "time_shape", made_up)
    with running(
        served.base.merged, {**ON, "force": False}, **LORA | {"max_num_seqs": 2}
    ) as engine:
        assert [len(set(x) - {None}) for x in slots.values()] == [0, 0, 1, 2]
        assert len(engine.status()["program"]["lora"]["routing"]["timings"]) == 2
        assert_matches(engine, [served.base], {"slower": 3})
        assert_matches(engine, [served.base] * 2)
        assert_matches(engine, [served.first])
        assert_matches(engine, [served.first, served.base], {"slower": 6})


@takes_adapters
@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("fault", ["a slice", "the slots", "the engine's slots"])
def test_a_kernel_that_misreads_adapters_leaves_those_to_stock(served, fault, monkeypatch):
    from vllm_mpk.engines.vllm.worker import lora_slots

    slots_of, use_adapters = lora_slots._slots_of, Decoder.use_adapters

    def with_the_first_a(layer):
        return [x._replace(a=slots_of(layer)[0].a) for x in slots_of(layer)]

    if fault == "a slice":
        monkeypatch.setattr(lora_slots, "_slots_of", with_the_first_a)
    else:  # The check's first call is for the kernels alone, and the next is the engine's.
        right = [True] * (fault != "the slots")

        def with_one_slot(decoder, slots):
            use_adapters(decoder, slots if right and right.pop() else [0] * len(slots))

        monkeypatch.setattr(Decoder, "use_adapters", with_one_slot)
    with running(served.base.merged, ON, **LORA) as engine:
        assert "the start-up check failed" in declined(engine)
        assert_matches(engine, [served.first, served.base], {"lora": 6})
        assert_matches(engine, [served.base])


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("mpk", "options", "cause"),
    [
        ({"lora": False}, {}, "--mpk-lora is off"),
        pytest.param(
            ON,
            {"lora_target_modules": [*PROJECTIONS, "lm_head"]},
            "adapters on logits_processor (LogitsProcessorWithLoRA) are not supported",
            marks=[takes_adapters, pytest.mark.slow],
        ),
        pytest.param(
            ON,
            {"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 2}},
            "not supported with speculative decoding",
            marks=[takes_adapters, pytest.mark.slow],
        ),
    ],
    ids=["off", "head", "speculation"],
)
def test_other_steps_with_adapters_run_on_stock_and_say_why(served, mpk, options, cause):
    with running(served.base.merged, mpk, **LORA | options) as engine:
        assert cause in declined(engine)
        assert_matches(engine, [served.base, served.first], {"lora": 6})
        assert_matches(engine, [served.base])


@takes_adapters
@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", PROJECTIONS), ("phi3", ("o_proj", "gate_up_proj", "down_proj"))],
)
def test_other_families_match(family, targets, tmp_path):
    """vLLM runs transformers' models for these. It gives Phi-3's qkv_proj no slots."""
    model = make_other(family) if family == "phi3" else make_model(family)
    base, adapter = (
        Adapter(None, save(model, tmp_path)),
        adapter_for(model, tmp_path, 1, 8, targets),
    )
    with running(base.merged, ON, **LORA) as engine:
        assert_matches(engine, [base, adapter])


@takes_adapters
@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the emulator stands in for a GPU")
def test_the_kernels_own_source_reads_vllms_slots(served):
    with emulating(), running(served.base.merged, ON, dtype="bfloat16", **LORA) as engine:
        assert_matches(engine, [served.first, served.base, served.partial])


@takes_adapters
@pytest.mark.slow
@pytest.mark.cpu
def test_a_mixture_takes_adapters_on_all_but_its_routed_experts(tmp_path):
    model = make_other("qwen2_moe")
    base = Adapter(None, save(model, tmp_path))
    with running(base.merged, ON, **LORA, lora_target_modules=[*PROJECTIONS]) as engine:
        assert_matches(engine, [adapter_for(model, tmp_path, 1), base])
    for targets in (None, ["q_proj", "experts"]):
        starting = running(base.merged, ON, **LORA, lora_target_modules=targets)
        with pytest.raises(UnsupportedError, match="LoRA with experts"), starting:
            pass


@takes_adapters
@hybrids.needs_hybrids
@pytest.mark.slow
@pytest.mark.cpu
def test_a_gated_delta_nets_projections_take_adapters(tmp_path):
    model, targets = hybrids.make_hybrid("qwen3_5_text"), ("_proj", "_qkv", "_z", "_b")
    base = Adapter(None, save(model, tmp_path))
    with running(base.merged, ON, **LORA | hybrids.OPTIONS) as engine:
        assert_matches(engine, [adapter_for(model, tmp_path, 1, 8, targets), base])


@takes_adapters
@pytest.mark.slow
def test_adapters_on_fp8_weights_match(tmp_path):
    path, options, truth = write(make_model(), tmp_path, "compressed-channel")
    batch = [adapter_for(AutoModelForCausalLM.from_pretrained(truth), tmp_path, 1)]
    batch += [Adapter(None, truth), batch[0]]
    with running(path, ON, **LORA, **options) as engine:
        assert not declined(engine)
        if not ON_GPU:
            with unrounded_activations():
                assert_matches(engine, batch)
            return
        errors = {}
        for is_ours in (True, False):  # Stock rounds its activations, so it is the further off.
            engine.enable(is_ours)
            requests, counts = decode(engine, batch, 25, lengths=(2, 2, 2))
            assert counts == {"tokens" if is_ours else "disabled": 72}
            exact = [exact_logits(engine, *pair) for pair in zip(requests, batch, strict=True)]
            pairs = zip(map(logits_of, requests), exact, strict=True)
            errors[is_ours] = torch.cat([(rms(x - y) / rms(y))[1:] for x, y in pairs]).median()
        assert errors[True] < errors[False] < 0.3


@takes_adapters
@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="it needs vLLM on its CPU platform, as the command has it")
def test_check_and_build_foresee_an_engines_kernels(served):
    from vllm_mpk.engines.vllm.offline.dry_run import dry_run

    def answer(flags):
        limits = "--enable-lora --mpk-lora --max-loras 2 --max-num-seqs 8 --max-model-len 64"
        limits += " --no-mpk-prefill"
        return dry_run([served.base.merged, *f"--dtype bfloat16 {limits} {flags}".split()], h100)

    inspect_models_in_this_process()
    h100 = KNOWN["h100"]
    result, narrow = answer(""), answer("--max-lora-rank 1")
    assert result.lora == {"declined": None, "max_tokens": 8} and "lora" not in result.fallbacks
    assert "rank is 1" in narrow.lora["declined"] and "lora" in narrow.fallbacks
    assert any("LoRA" in x and "rank is 1" in x for x in narrow.cautions)
    ranks = answer("-tp 2 -pp 2")
    assert ranks.lora == result.lora and len(ranks.programs) == 4 * len(result.programs)
    with running(served.base.merged, ON, dtype="bfloat16", **LORA) as engine:
        graph = worker_of(engine)._supervisor.adapted.decoder.graph
    (program,) = compile_programs(graph, h100.sms, load_tuning(graph, h100))
    assert kernel_source(program, 8) in [kernel_source(x, 8) for x in result.programs]
