"""`--mpk-itl-target`: its values, and its decisions in vLLM's scheduler, from given step times."""

import copy
import functools
import random
from pathlib import Path

import pytest
from engines import ON_GPU, inspect_models_in_this_process
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.request import RequestStatus

from vllm_mpk import UnsupportedError, engine_args
from vllm_mpk.engines.vllm import releases
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.serving import path_choice
from vllm_mpk.serving.chunk_sizer import OUTLIERS
from vllm_mpk.serving.step_costs import MIN_CHUNK

if releases.series() < releases.FIRST_PACING:
    pytest.skip("this vLLM's target is declined", allow_module_level=True)

from arriving import under_arrivals
from pacing import COSTS, TARGET, Simulation

from vllm_mpk.engines.vllm.engine_core.pacer import PATIENCE
from vllm_mpk.engines.vllm.messages import WorkerStats

pytestmark = pytest.mark.cpu
MODEL = str(Path(__file__).parents[2] / "benchmarks/models/qwen3-0.6b")
OPTIONS = {"skip_tokenizer_init": True, "max_model_len": 16384, "max_num_batched_tokens": 4096}


def config_for(mpk, **options):
    inspect_models_in_this_process()
    options = {**OPTIONS, "block_size": 16, **engine_args(**mpk), **options}
    return EngineArgs(MODEL, **options).create_engine_config()


@functools.cache
def shared_config():
    return config_for({})


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def simulate(request, monkeypatch):
    def simulation(target=TARGET, policy="fcfs", is_stock=False, **options):
        config = copy.copy(shared_config())
        config.additional_config = engine_args(itl_target=target)["additional_config"]
        scheduling = config.scheduler_config = copy.copy(config.scheduler_config)
        scheduling.async_scheduling, scheduling.policy = request.param, policy
        if is_stock:
            scheduling.scheduler_cls = None
        return Simulation(config, monkeypatch, **options)

    return simulation


def chunks_of(name, steps):
    return [step.chunks[name] for step in steps if name in step.chunks]


def random_load(simulation, priorities=1):
    draw = random.Random(0)
    for index in range(40):
        prompt, tokens = draw.choice([1, 17, 300, 1500]), draw.randint(1, 40)
        simulation.add(str(index), prompt, tokens, draw.randrange(priorities), draw.randint(1, 20))
        for _ in range(draw.randrange(6)):
            simulation.step()
    simulation.finish(*map(str, range(40)))
    return simulation.steps


def test_the_flag_reaches_the_settings():
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    flags = ["--model", MODEL, "--executor", "mpk", "--mpk-itl-target"]
    assert Settings.of(parser.parse_args([*flags, "12.5"])) == Settings(itl_target=12.5)
    with pytest.raises(SystemExit, match=r"positive number of milliseconds, not 0\.0"):
        parser.parse_args([*flags, "0"])
    with pytest.raises(SystemExit, match="--mpk-itl-target needs --executor mpk"):
        parser.parse_args(["--model", MODEL, "--mpk-itl-target", "12"])


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), True, "12"])
def test_a_bad_target_is_named(value):
    with pytest.raises(ValueError, match=f"--mpk-itl-target.*milliseconds, not {value!r}"):
        engine_args(itl_target=value)


@pytest.mark.skipif(ON_GPU, reason="vLLM itself refuses more ranks than there are GPUs")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_chunked_prefill": False, "max_model_len": 64}, "without chunked prefill"),
        ({"pipeline_parallel_size": 2}, "with pipeline parallelism"),
    ],
)
def test_what_cannot_be_paced_is_refused_by_name(options, cause):
    with pytest.raises(UnsupportedError, match=f"--mpk-itl-target is not supported {cause}"):
        config_for({"itl_target": TARGET}, **options)


def test_an_earlier_vllm_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(releases, "FIRST_PACING", (9, 9))
    with pytest.raises(UnsupportedError, match="--mpk-itl-target is not supported on vLLM"):
        config_for({"itl_target": TARGET})


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_without_a_target_or_with_a_distant_one_the_steps_are_stocks(simulate, policy):
    def steps(target, is_stock=False):
        simulation = simulate(target, policy, is_stock, blocks=300)
        simulation.stream()
        return random_load(simulation, priorities=3)

    stock = steps(None, is_stock=True)
    assert steps(None) == stock == steps(1e6)
    assert max(step.ms for step in stock if step.decoding) > 3 * TARGET


@pytest.mark.parametrize(("policy", "blocks"), [("fcfs", 4000), ("fcfs", 200), ("priority", 300)])
def test_under_load_every_step_meets_the_target_and_every_request_ends(simulate, policy, blocks):
    simulation = simulate(policy=policy, blocks=blocks)
    simulation.stream()
    steps = random_load(simulation, priorities=3)
    mixed = [step for step in steps if step.chunks and step.decoding]
    assert max(step.ms for step in mixed) <= TARGET + 1e-6
    assert simulation.stats.mixed == pytest.approx(len(mixed), abs=2) and simulation.stats.held > 20


def test_chunks_fill_the_target_and_shrink_as_the_context_grows(simulate):
    simulation = simulate()
    simulation.stream()
    simulation.add("long", 9000)
    *full, _last = (step for step in simulation.finish("long") if step.chunks)
    assert all(TARGET - 0.06 < step.ms <= TARGET and step.decoding for step in full)
    assert full[0].chunks["long"] == 254 and full[-1].chunks["long"] < 170


def test_a_prefix_hit_is_not_fed_again_but_counts_as_context(simulate):
    simulation = simulate()
    simulation.add("first", 8000, word=7)
    assert chunks_of("first", simulation.finish()) == [4096, 3904]  # Nothing is decoding.
    simulation.stream()
    simulation.add("second", 8400, word=7)
    chunks = chunks_of("second", simulation.finish("second"))
    assert sum(chunks) == 400 and chunks[0] == 168


@pytest.mark.parametrize(
    ("target", "prompt", "chunks"), [(TARGET, 255, [253, 2]), (4.55, 17, [17])]
)
def test_no_lone_token_is_left_of_a_prompt(simulate, target, prompt, chunks):
    simulation = simulate(target)
    simulation.stream()
    simulation.add("prompt", prompt)
    assert chunks_of("prompt", simulation.finish("prompt")) == chunks


def test_chunks_follow_the_measured_times(simulate):
    simulation = simulate()
    simulation.stream()
    simulation.slowdown = 1.5
    simulation.add("slow", 6000)
    late = [step for step in simulation.finish("slow") if step.ms > TARGET + 1e-6]
    assert OUTLIERS < len(late) <= OUTLIERS + 2 and simulation.stats.missed >= len(late)
    assert simulation.stats.correction == pytest.approx(1.5)
    simulation.slowdown = 0.5
    simulation.add("fast", 12000)
    assert max(chunks_of("fast", simulation.finish("fast"))) > 400


def test_prompts_advance_in_order_under_a_target_that_cannot_be_met(simulate):
    simulation = simulate(target=1)
    simulation.stream()
    for name in "abc":
        simulation.add(name, 200)
    steps = simulation.finish(*"abc")
    order = [name for step in steps for name in step.chunks]
    assert order == sorted(order) and len(order) <= 3 * (200 // MIN_CHUNK + 1)
    assert all(step.decoding for step in steps) and max(step.ms for step in steps) < 5.1
    assert simulation.stats.missed == simulation.stats.mixed > 0


@pytest.mark.parametrize(
    ("policy", "priority", "is_held"),
    [("priority", 0, False), ("priority", 1, True), ("priority", 2, True), ("fcfs", 0, True)],
)
def test_a_prompt_is_held_only_for_its_own_priority_or_higher(simulate, policy, priority, is_held):
    simulation = simulate(policy=policy)
    simulation.stream(priority=1)
    simulation.stream("lowest", priority=5)
    simulation.add("prompt", 2000, priority=priority)
    assert (chunks_of("prompt", simulation.finish("prompt")) != [2000]) == is_held


def test_an_urgent_prompt_overtakes_one_in_progress_which_still_advances(simulate):
    simulation = simulate(policy="priority")
    simulation.stream()
    simulation.add("batch", 8000, priority=2)
    simulation.step()
    simulation.add("urgent", 8000, priority=1)
    steps = [step for step in simulation.finish("urgent") if step.chunks]
    turns = [index for index, step in enumerate(steps[:-1]) if "batch" in step.chunks]
    assert turns == list(range(0, len(steps) - 1, PATIENCE + 1)) and len(turns) > 3
    assert max(step.ms for step in steps) <= TARGET


@pytest.mark.parametrize("priority", [0, 1], ids=["unpaced", "paced"])
def test_a_prompt_in_progress_ends_under_endless_urgent_ones(simulate, priority):
    simulation = simulate(policy="priority")
    simulation.stream(priority=1)
    simulation.add("batch", 1500, priority=2)
    for index in range(8 * (PATIENCE + 1)):
        simulation.step()
        simulation.add(str(index), 600, priority=priority)
    assert "batch" not in simulation.scheduler.requests


def test_a_decoding_request_behind_a_prompt_keeps_its_turn(simulate):
    simulation = simulate(policy="priority")
    simulation.stream()
    simulation.add("batch", 8000, priority=2)
    simulation.step()
    simulation.add("chat", 20, tokens=10, priority=1)
    steps = simulation.finish("chat")
    turns = [index for index, step in enumerate(steps) if "chat" in step.decoding]
    assert turns == list(range(2, 11)) and all("batch" in steps[x].chunks for x in turns)


def test_a_preempted_request_is_computed_again_within_the_target(simulate):
    simulation = simulate(blocks=82)
    simulation.stream()
    simulation.add("first", 600, tokens=100)
    simulation.add("second", 600, tokens=100)
    steps = simulation.finish("second")
    assert sum(chunks_of("second", steps)) > 600
    assert max(step.ms for step in steps if step.decoding) <= TARGET


def test_an_urgent_prompt_without_blocks_does_not_stop_the_one_that_has_them(simulate):
    simulation = simulate(policy="priority", blocks=200)
    simulation.stream()
    simulation.add("batch", 2000, priority=2)
    simulation.step()
    simulation.add("urgent", 3000, priority=1)
    steps = simulation.finish("batch")
    assert len(steps) <= 2 * len(chunks_of("batch", steps)) + 2
    assert sum(chunks_of("urgent", steps + simulation.finish("urgent"))) >= 3000


def test_aborting_a_held_prompt_holds_up_no_other(simulate):
    simulation = simulate(policy="priority")
    simulation.stream()
    for name, priority in (("batch", 2), ("urgent", 1)):
        simulation.add(name, 8000, priority=priority)
        simulation.step()
    simulation.scheduler.finish_requests("urgent", RequestStatus.FINISHED_ABORTED)
    assert simulation.step().chunks.keys() == {"batch"}


@pytest.mark.parametrize(("target", "burst"), [(None, 16), (TARGET, 4), (1, 1)])
def test_a_burst_fits_the_target(simulate, target, burst, monkeypatch):
    for margin in ("OVERLAPPED_MARGIN", "SERIAL_MARGIN"):  # Without a target, bursts are longest.
        monkeypatch.setattr(path_choice, margin, 1e9)
    worker = WorkerStats(can_burst=True, token_seconds=2.5e-3, step_costs=COSTS)
    simulation = simulate(target, worker=worker)
    monkeypatch.setattr(simulation.scheduler, "_usual_host_seconds", lambda: 1e-3)
    simulation.stream()
    assert simulation.step().decoding == {"stream": burst}


def test_a_server_that_fell_back_to_stock_is_not_paced(simulate):
    simulation = simulate(worker=WorkerStats())
    simulation.stream()
    simulation.add("prompt", 2000)
    assert chunks_of("prompt", simulation.finish("prompt")) == [2000]


@pytest.mark.parametrize("simulate", [True], ids=["async"], indirect=True)
@pytest.mark.parametrize(("rate", "ttft_ms"), [(8, 250), (16, 2500)])
def test_an_h200_meets_the_target_even_when_prompts_pile_up(simulate, rate, ttft_ms):
    result = under_arrivals(simulate(blocks=10_000), rate, requests=80)
    assert result.p99_itl_ms <= TARGET and result.median_ttft_ms <= ttft_ms
