"""`--executor mpk` alone takes wide steps, prompts and adapters, and can do without each."""

import logging
from contextlib import contextmanager

import pytest
from bursts import assert_greedy_for, generate
from engines import ON_GPU, inspect_models_in_this_process, prompts, running, save
from lora_engines import Adapter, adapter_for, assert_matches
from models import make_model

from vllm_mpk import UnsupportedError
from vllm_mpk.cli import check
from vllm_mpk.engines.vllm import releases
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.wide_linear import WideLinear
from vllm_mpk.runtime import build, decoder
from vllm_mpk.runtime.build import LocalMemoryError

pytestmark = [
    pytest.mark.skipif(releases.series() < releases.FIRST_WIDE, reason="this vLLM has none"),
    pytest.mark.cpu,
]
LIMITS = {"max_num_seqs": 20, "max_model_len": 64, "max_num_batched_tokens": 40, "block_size": 16}
LORA = {"enable_lora": True, "max_loras": 1}


@pytest.fixture(scope="session")
def model():
    return make_model("qwen3", num_hidden_layers=1)


@pytest.fixture(scope="session")
def checkpoint(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("qwen3"))


@contextmanager
def by_default(checkpoint, **options):
    with running(checkpoint, has_defaults=True, **LIMITS, **options) as engine:
        yield engine


def decode(engine, rows):
    """Returns where the tokens were made. The prompts fit one step."""
    with engine.counting() as counts:
        requests = engine.generate(prompts(*[2] * rows), 2)
    assert engine.error(requests) <= 1
    return counts


def warnings_in(caplog):
    ours = (
        x
        for x in dict.fromkeys(caplog.records)
        if x.name == "vllm.mpk" and x.levelno >= logging.WARNING
    )
    return [x.getMessage() for x in ours if "No GPU" not in x.getMessage()]


def failing(error, has_fault):
    def builder(programs):
        if any(map(has_fault, programs)):
            raise error
        return []

    return builder


SPILLING = failing(LocalMemoryError("it spills:\nthe report"), lambda x: x.is_wide)


def test_all_three_are_on_and_the_start_is_accounted_for(model, checkpoint, tmp_path, caplog_vllm):
    with by_default(checkpoint, **LORA) as engine:
        assert decode(engine, 20) == {"tokens": 20}
        status = engine.status()
        assert status["prompt_tokens"] == 40 and status["wide_steps"] == 2
        assert_matches(engine, [adapter_for(model, tmp_path, 1), Adapter(None, checkpoint)])
    seconds = status["start_up"]
    assert [*seconds] == ["trace", "compile", "build", "check", "timing"]
    assert min(seconds[x] for x in ("trace", "compile", "check")) > 0
    assert "The megakernel added" in caplog_vllm.text and not warnings_in(caplog_vllm)


def test_a_wrong_wide_kernel_leaves_its_steps_to_stock(checkpoint, monkeypatch, caplog_vllm):
    multiply = WideLinear.multiply
    monkeypatch.setattr(WideLinear, "multiply", lambda *args: multiply(*args).flip(0))
    with by_default(checkpoint) as engine:
        assert (decode(engine, 16), decode(engine, 17)) == ({"tokens": 16}, {"batch_size": 17})
        status = engine.status()
    assert not (status["wide_steps"] or status["prompt_tokens"])
    assert status["program"]["max_tokens"] == 16
    (warning,) = warnings_in(caplog_vllm)
    assert "more than 16 tokens or with prompt tokens" in warning and "check failed" in warning


@pytest.mark.slow
def test_a_fault_that_all_kernels_share_still_stops_the_start(checkpoint, monkeypatch):
    run = Attention.run
    monkeypatch.setattr(
        Attention, "run", lambda *x: run(*x[:2], [row._replace(slot=-1) for row in x[2]], x[3])
    )
    with pytest.raises(UnsupportedError, match="check failed"), by_default(checkpoint):
        pass


def test_a_wide_kernel_that_spills_gives_way_to_others(checkpoint, monkeypatch, caplog_vllm):
    monkeypatch.setattr(decoder, "build_nothing", SPILLING)
    with by_default(checkpoint) as engine:
        assert decode(engine, 20) == {"tokens": 20}
        status = engine.status()
    assert not status["wide_steps"] and status["program"]["prefill"]["max_tokens"] == 32
    assert [x.endswith("cannot be built: it spills.") for x in warnings_in(caplog_vllm)] == [
        True
    ] * 2


@pytest.mark.skipif(ON_GPU, reason="it needs vLLM on its CPU platform, as the command has it")
def test_check_and_build_meet_the_same_spill(checkpoint, monkeypatch, capfd):
    built = []

    def build_all(programs, must_store=False):
        SPILLING(programs)
        built.extend(x.max_rows for x in programs)
        return []

    inspect_models_in_this_process()
    monkeypatch.setattr(build, "build_all", build_all)
    arguments = f"{checkpoint} --dtype bfloat16 --max-num-seqs 64 --max-model-len 64".split()
    assert check.check(arguments, "h100", as_json=True) == 0 and not built
    assert "it has more than 32 tokens" in capfd.readouterr().out
    assert check.build(arguments, "h100") == 0 and built == [32, 32]


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["build", "bind"])
def test_any_failure_with_prompts_or_adapters_costs_only_those(
    stage, model, checkpoint, tmp_path, monkeypatch, caplog_vllm
):
    error, bind = RuntimeError("it broke"), decoder.Decoder.bind

    def is_optional(program):
        return program.prefills or any(":a_" in name for name in program.externals)

    def bind_or_fail(self, *args):
        failing(error, is_optional)([self.executors[0].program])
        bind(self, *args)

    if stage == "build":
        monkeypatch.setattr(decoder, "build_nothing", failing(error, is_optional))
    else:
        monkeypatch.setattr(decoder.Decoder, "bind", bind_or_fail)
    with by_default(checkpoint, **LORA) as engine:
        assert decode(engine, 20) == {"tokens": 20} and not engine.status()["prompt_tokens"]
        assert_matches(engine, [adapter_for(model, tmp_path, 1)], {"lora": 3})
    prompts_line, adapters_line = warnings_in(caplog_vllm)
    assert "prompt tokens" in prompts_line and "LoRA" in adapters_line
    assert all("RuntimeError (it broke)" in x for x in (prompts_line, adapters_line))


@pytest.mark.slow
def test_rounds_go_on_without_a_wrong_wide_kernel(checkpoint, monkeypatch):
    multiply = WideLinear.multiply
    monkeypatch.setattr(WideLinear, "multiply", lambda *args: multiply(*args).flip(0))
    drafter = {"method": "ngram_gpu", "num_speculative_tokens": 3}
    with by_default(checkpoint, speculative_config=drafter) as engine:
        for rows, counted in ((4, "tokens"), (5, "batch_size")):
            with engine.counting() as counts:
                requests = generate(engine, [[7, 8] * 2] * rows, max_tokens=3, temperature=0)
            assert counted in counts
            assert_greedy_for(checkpoint, requests)
        status = engine.status()
    assert status["program"]["speculation"]["round"]["max_tokens"] == 16
    assert status["bursts"] and not status["wide_steps"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_request_may_have_more_drafts_than_the_kernels_for_few_rows_hold(checkpoint):
    options = {"max_num_seqs": 2, "max_model_len": 128}
    drafter = {"method": "ngram_gpu", "num_speculative_tokens": 19}
    with running(checkpoint, has_defaults=True, speculative_config=drafter, **options) as engine:
        requests = generate(engine, [[7, 8] * 2] * 2, max_tokens=5, temperature=0)
        status = engine.status()
    assert_greedy_for(checkpoint, requests)
    assert status["program"]["speculation"]["round"]["max_tokens"] == 40
    assert status["bursts"] and status["prompt_tokens"] == 8 and not status["stock_steps"]
