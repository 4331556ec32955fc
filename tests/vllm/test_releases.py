"""What each vLLM release gets: everything, the forward pass, or a refusal by name."""

import pytest
from bursts import assert_greedy_for, generate, scheduler_of
from engines import prompts, running, save
from models import make_model
from packaging.version import Version

from vllm_mpk import UnsupportedError
from vllm_mpk.engines.vllm import releases

NIGHTLY = "{}.{}.9.dev1".format(*releases.series())


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save(make_model("qwen3"), tmp_path_factory.mktemp("qwen3"))


def pose_as(monkeypatch, version):
    monkeypatch.setattr(releases, "installed", lambda: Version(version))


@pytest.mark.parametrize(
    ("version", "gets"),
    [
        *((x, "all") for x in ("0.26.0", "0.33.0", "0.34.2", "0.35.1.post1", "0.36.0+cu129")),
        *((x, "forward") for x in ("0.27.1", "0.32.0", "0.36.1rc1.dev5+g1", "0.37.0", "1.0.0")),
        ("0.25.1", "vLLM 0.25.1 is older than 0.26 (use vLLM 0.36)"),
    ],
)
def test_what_a_release_gets(version, gets, monkeypatch):
    pose_as(monkeypatch, version)
    taken = "forward" if releases.forward_only_cause() else "all"
    assert next(releases.refusal_causes(), taken) == gets


@pytest.mark.every_release
def test_an_untested_vllm_gets_the_forward_pass_and_says_so(checkpoint, monkeypatch, caplog_vllm):
    pose_as(monkeypatch, NIGHTLY)
    with running(checkpoint) as engine:
        assert type(scheduler_of(engine)).__module__.startswith("vllm.")
        assert_greedy_for(checkpoint, generate(engine, prompts(9, 20), max_tokens=6, temperature=0))
        status = engine.status()
        assert (status["tokens"], status["bursts"], status["declined"]) == (10, {}, None)
        assert f"{NIGHTLY} is untested" in status["forward_only"]
        assert f"{status['forward_only']}. It gets the megakernel's forward" in caplog_vllm.text
        engine.enable(False)
        with engine.counting() as counts:
            assert engine.error(engine.generate(prompts(9), 3)) <= 1
        assert counts == {"disabled": 2}


def rename_a_parameter(monkeypatch):
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager as Graphs

    stock = Graphs.run_fullgraph
    monkeypatch.setattr(Graphs, "run_fullgraph", lambda self, graph: stock(self, graph))


def move_a_buffer(monkeypatch):
    monkeypatch.setattr("vllm_mpk.engines.vllm.worker.memory.step_inputs", lambda x, graph: x.moved)


def bypass_the_graph_manager(monkeypatch):
    from vllm_mpk.engines.vllm.worker.runner import MpkModelRunner

    def launching(runner, launcher):
        return pytest.MonkeyPatch.context()

    monkeypatch.setattr(MpkModelRunner, "launching", launching)


def reorder_the_rows(monkeypatch):
    from vllm_mpk.engines.vllm.worker.runner import Launcher

    forward = Launcher._forward

    def reversing(launcher, rows):
        hidden, state = forward(launcher, rows), launcher._runner.model_state
        state.kernel_logits = state.kernel_logits.flip(0)
        return hidden

    monkeypatch.setattr(Launcher, "_forward", reversing)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (rename_a_parameter, r"is untested.*run_fullgraph takes \(graph\)"),
        (move_a_buffer, "is untested.*no attribute 'moved'"),
        (bypass_the_graph_manager, "did not launch the kernel"),
        (reorder_the_rows, "differs from stock in the engine's logits"),
    ],
)
def test_an_untested_vllm_stops_start_up_or_serves_on_stock(checkpoint, change, cause, monkeypatch):
    pose_as(monkeypatch, NIGHTLY)
    change(monkeypatch)
    with pytest.raises(UnsupportedError, match=f"{cause}.*--mpk-fallback"), running(checkpoint):
        pass
    with running(checkpoint, {"fallback": True}) as engine:
        requests = engine.generate(prompts(9), 3)
        status = engine.status()
        assert status["declined"] and status["fallbacks"] == {"unsupported": 2}
        assert engine.error(requests) <= 1
