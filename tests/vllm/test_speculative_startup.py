"""With a drafter, start-up checks what the drafter reads, and times steps that have drafts."""

from dataclasses import replace

import pytest
from bursts import assert_greedy_for, generate, seen
from drafters import save_pair
from emulator import emulating
from engines import prompts
from speculation import GREEDY, acceptance, assert_partly_accepted, in_rounds, speculating, verified

from vllm_mpk import UnsupportedError
from vllm_mpk.ops.attention import Attention
from vllm_mpk.runtime.build import ROW_LIMITS
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.reference import ReferenceExecutor
from vllm_mpk.serving import path_timing


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    return save_pair("eagle3", tmp_path_factory.mktemp("eagle3"))


def assert_refused(pair, figures):
    with pytest.raises(UnsupportedError, match=figures), speculating(pair.target, pair.config()):
        pass


def test_a_wrong_auxiliary_state_is_refused(pair, monkeypatch):
    from vllm_mpk.engines.vllm.worker.worker import MpkWorker

    def trace_wrongly(worker, trace=MpkWorker._trace):
        graph = trace(worker)
        return replace(graph, named={**graph.named, "aux_1": graph.named["aux_2"]})

    monkeypatch.setattr(MpkWorker, "_trace", trace_wrongly)
    assert_refused(pair, r"logits by \d\.\d% .* aux_0 by 0\.\d% .* aux_1 by \d\d+\.\d%")


@pytest.mark.cpu
def test_a_fault_that_only_a_requests_later_rows_have_is_refused(pair, monkeypatch):
    def run_wrongly(body, tile, rows, tensors, run=Attention.run):
        run(body, tile, [row._replace(slot=-1) if row.earlier else row for row in rows], tensors)

    monkeypatch.setattr(Attention, "run", run_wrongly)
    assert_refused(pair, r"kv by [\d.]+% \(100\.0% at worst")


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(("method", "drafts"), [("eagle3", 3), ("dflash", 15)])
def test_the_check_passes_at_a_gpus_sizes_and_dtype(method, drafts, tmp_path, monkeypatch):
    monkeypatch.setattr(ReferenceExecutor, "row_limits", ROW_LIMITS)
    pair = save_pair(method, tmp_path)
    options = {"dtype": "bfloat16", "max_model_len": 512}
    with speculating(pair.target, pair.config(drafts), **options) as engine:
        program = engine.status()["program"]
    for errors in (program["self_check"], program["speculation"]["round"]["self_check"]):
        assert 0 < max(errors.values()) < 0.05


def test_both_paths_are_timed_on_steps_with_drafts(pair, tmp_path, monkeypatch):
    from vllm_mpk.engines.vllm.worker.timed_steps import TimedSteps

    shapes = []

    def made_up(steps, requests, context, time_shape=TimedSteps.time_shape):
        """The real steps run, and made-up times let stock win for two requests."""
        assert min(time_shape(steps, requests, context)) > 0
        shapes.append(steps._runner.model_state.input_batch.num_tokens)
        return path_timing.Timing(requests, context, requests, 1.5)

    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Decoder, "is_timed", True)
    monkeypatch.setattr(path_timing, "CONTEXTS", (8,))
    monkeypatch.setattr(path_timing, "BUDGET_SECONDS", 1e6)
    monkeypatch.setattr(TimedSteps, "time_shape", made_up)
    with speculating(pair.target, pair.config(2), True, force=False, max_num_seqs=2) as engine:
        assert shapes == [3, 6]
        for inputs, path in ((prompts(5), "tokens"), (prompts(5) * 2, "slower")):
            with engine.counting() as counts:
                assert_greedy_for(pair.target, generate(engine, inputs, max_tokens=6, **GREEDY))
            assert counts.keys() == {path}


@pytest.mark.parametrize(
    ("weight", "figures"),
    [
        ("drafter.model.fc.weight", r"round's logits by \d\.\d% .* kv by \d\d+\.\d%"),
        ("drafter.lm_head.weight", r"round's .* kv by \d\.\d% .* drafts by \d\d+\.\d%"),
    ],
    ids=["kv", "drafts"],
)
def test_a_round_that_drafts_wrongly_is_refused(pair, weight, figures, monkeypatch):
    from vllm_mpk.engines.vllm.worker.worker import MpkWorker

    def trace_wrongly(worker, trace=MpkWorker._trace_round):
        graph = trace(worker)
        (name,) = (name for name in graph.weights if name.startswith(weight))
        return replace(graph, weights={**graph.weights, name: -graph.weights[name]})

    monkeypatch.setattr(MpkWorker, "_trace_round", trace_wrongly)
    assert_refused(pair, figures)


@pytest.mark.cpu
@pytest.mark.slow
def test_the_kernels_own_source_passes_the_check_and_decodes(pair):
    with emulating(), speculating(pair.target, pair.config(), True, dtype="bfloat16") as engine:
        settings = {"max_tokens": 12, **GREEDY}
        with acceptance(engine) as counts:
            ours = in_rounds(engine, prompts(13, 30), **settings)
        assert_partly_accepted(counts)
        assert seen(ours) == seen(verified(engine, prompts(13, 30), **settings))
