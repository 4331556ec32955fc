"""`vllm-mpk profile`. Without a GPU, its report is fed spans with known times."""

import json
import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest
import torch
from models import make_model, make_other
from rich.console import Console
from state_rig import make_hybrid

from vllm_mpk import _C
from vllm_mpk.cli.profile import breakdown
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.timeline import Timeline, write_picture, write_trace
from vllm_mpk.measure.workload import random_context, random_model
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.targets.gpus import Gpu

PROFILE = [sys.executable, "-m", "vllm_mpk", "profile"]
OPERATORS = "embedding rotary q_proj k_proj v_proj attention o_proj down_proj norm lm_head sample"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    make_model(tie_word_embeddings=True).config.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def decoder(folder):
    return Decoder(trace_causal_lm(random_model(folder, "cpu")))


@pytest.fixture(scope="module")
def timeline(decoder):
    """Tasks take 4 µs each. Warp 3 waits longest for inputs, 1 µs, and then 0.5 µs for data."""
    program = decoder.executors[0].program
    turns = np.concatenate([np.arange(n) for n in np.diff(program.sections.queue_starts)])[:, None]
    spans = np.zeros((len(turns), _C.WORKER_WARPS), _C.SPAN)
    spans["begin_ns"] = 2**60 + 4000 * turns
    spans["end_ns"] = spans["begin_ns"] + 4000
    spans["begin_cycle"] = (2**32 - 100 + 8000 * turns) % 2**32  # the clock wraps around
    spans["end_cycle"] = spans["begin_cycle"] + 8000
    spans["dependency_cycles"], spans["data_cycles"] = 10, 5000
    spans["dependency_cycles"][:, 3], spans["data_cycles"][:, 3] = 2000, 1000
    return Timeline.of(program, spans)


def test_a_random_context_decodes_and_its_bytes_are_counted(decoder):
    layers, kv_heads, head_size = 2, 2, 64
    caches, inputs, kv_bytes, *_ = random_context(decoder.graph, Case.parse("2x70+1x5"))
    assert kv_bytes == 145 * layers * kv_heads * head_size * 2 * 2
    assert inputs.lengths.tolist() == [70, 70, 5] and len(set(inputs.slots.tolist())) == 3
    decoder.bind(caches, inputs)
    assert decoder.step(3, 70).logits.isfinite().all()
    assert decoder.graph.weight_bytes == 2 * 256 * (layers * (512 + 256 + 3 * 512) + 1000)


def test_time_is_shared_out_by_operator_beside_its_floor(timeline):
    shares = timeline.shares(kv_bytes=5000, bytes_per_us=1000)
    assert {*OPERATORS.split(), "gate_proj + up_proj"} <= shares.keys()
    # In each of the two layers, the MLP's projections have a task on every SM.
    assert shares["down_proj"] == pytest.approx((5, 2, 1, 2 * 256 * 512 * 2 / 1000))
    assert shares["gate_proj + up_proj"].floor == 2 * shares["down_proj"].floor
    assert shares["attention"].floor == 5

    console = Console(record=True, width=100)
    console.print(breakdown(shares))
    rows = {line.split()[0]: line.split()[1:] for line in console.export_text().splitlines()}
    assert rows["down_proj"] == ["5.0", "2.0", "1.0", "8.0", "524.3"]
    assert float(rows["all"][3]) == 4 * timeline.program.count("tasks") / 8


def test_the_floor_of_experts_is_for_those_that_were_read():
    program = (
        Decoder(trace_causal_lm(make_other("mixtral", dtype=torch.bfloat16))).executors[0].program
    )
    spans = np.zeros((program.count("tasks"), _C.WORKER_WARPS), _C.SPAN)
    shares = Timeline.of(program, spans).shares(0, bytes_per_us=1, experts_read=7)
    assert shares["experts' gate + up"].floor == 2 * shares["experts' down"].floor
    assert shares["experts' down"].floor == 7 * 256 * 512 * 2


def test_the_trace_has_a_track_for_each_sm_and_every_task_once(timeline, tmp_path):
    write_trace(timeline, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["ph"] == "M"] == [f"SM {n}" for n in range(8)]
    tasks = [event for event in events if event["ph"] == "X"]
    assert [task["args"]["task"] for task in tasks] == list(range(timeline.program.count("tasks")))
    for sm in range(8):
        times = [(task["ts"], task["dur"]) for task in tasks if task["tid"] == sm]
        assert times == [(4 * turn, 4) for turn in range(len(times))]


def test_a_hybrids_state_is_in_its_floor(tmp_path):
    make_hybrid("qwen3_5_text", "cpu").config.save_pretrained(tmp_path)
    decoder = Decoder(trace_causal_lm(random_model(str(tmp_path), "cpu")))
    context = random_context(decoder.graph, Case.parse("3x9"))
    layer = 4 * 128 * 128 * 4 + 3 * (2 * 256 + 512) * 2
    assert context.state_bytes == 3 * 2 * 2 * layer  # Each request reads and writes two layers.
    context.bind(decoder)
    assert decoder.step(3, 9).logits.isfinite().all()
    program = decoder.executors[0].program
    spans = np.ones((program.count("tasks"), _C.WORKER_WARPS), _C.SPAN)
    spans["end_ns"] = 2 + program.sections.tasks["op"][:, None]
    timeline = Timeline.of(program, spans)
    assert timeline.shares(0, 1, state_bytes=5000)["delta_net"].floor == 5000


def test_the_picture_shows_tasks(timeline, tmp_path):
    write_picture(timeline, tmp_path / "timeline.png")
    pixels = matplotlib.image.imread(tmp_path / "timeline.png")[..., :3]
    assert (np.ptp(pixels, axis=-1) > 0.1).mean() > 0.2  # of it is coloured


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--case", "129x9"], "128 rows"), (["--case", "1x0"], "ROWSxTOKENS"), ([], "needs a GPU")],
)
def test_what_cannot_be_profiled_is_named(folder, arguments, cause, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([*PROFILE, folder, *arguments], capture_output=True, text=True)
    assert done.returncode and cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.gpu
def test_the_command_traces_a_step(folder, decoder, tmp_path):
    output = subprocess.check_output([*PROFILE, folder, "--output", tmp_path], text=True)
    assert all(name in output for name in OPERATORS.split())
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tasks = [event for event in events if event["ph"] == "X"]
    sms = Gpu.of(torch.cuda.get_device_properties()).sms
    assert [event["tid"] for event in events if event["ph"] == "M"] == list(range(sms))
    # So small a model leaves a few SMs without a task.
    queues = np.diff(compile_program(decoder.graph, sms, False, Tuning()).sections.queue_starts)
    assert np.bincount([task["tid"] for task in tasks], minlength=sms).tolist() == queues.tolist()
    assert all(0 <= t["args"]["dependency_us"] + t["args"]["data_us"] <= t["dur"] for t in tasks)
    assert (tmp_path / "timeline.png").exists()


@pytest.mark.gpu
def test_the_command_traces_experts(tmp_path):
    make_other("mixtral").config.save_pretrained(tmp_path)
    output = subprocess.check_output([*PROFILE, tmp_path, "--output", tmp_path], text=True)
    assert "experts' down" in output and "chose 2.0 distinct experts a layer" in output
