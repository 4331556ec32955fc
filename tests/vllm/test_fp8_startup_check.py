"""The start-up check passes stock's rounding to FP8, and refuses a wrong scale in any one layer."""

from dataclasses import replace

import pytest
import torch
from engines import prompts, running
from fp8_engines import dense_and_experts, write
from harness.checkpoints import write_fp8
from harness.fp8_attention import fp8_attention_options
from models import make_model

from vllm_mpk import UnsupportedError
from vllm_mpk.runtime import probes
from vllm_mpk.runtime.startup_check import TYPICAL_LIMIT, run_check

KV_SCALES = [(0.031, 0.013), (0.017, 0.043)]
SHORT = {"max_model_len": 128, "max_num_seqs": 8, "block_size": 16}
O_PROJ = "model.layers.1.self_attn.o_proj:Fp8Blocks:scales"
EXPERTS = "model.layers.0.mlp.experts"
GATE_UP, DOWN = (f"{EXPERTS}.{x}_weight:Fp8Blocks" for x in ("w13", "w2"))
ATTENTION = "model.layers.1.self_attn.attn"


@pytest.fixture(autouse=True, scope="class")
def environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
        yield


def one_block_times(factor):
    def change(scales):
        changed = scales.clone()
        changed[(-1,) * scales.dim()] *= factor
        return changed

    return change


def changed(graph, name, change):
    return replace(graph, weights={**graph.weights, name: change(graph.weights[name])})


class TestProbes:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, environment, tmp_path_factory):
        folder = tmp_path_factory.mktemp("probes")
        path, _, _ = write(dense_and_experts(), folder, "fp8-block")
        write_fp8(folder / "source", path, "fp8-block", KV_SCALES)
        with running(path, kv_cache_dtype="fp8", **SHORT, **fp8_attention_options()) as engine:
            yield engine.llm.collective_rpc(lambda worker: worker)[0]

    @staticmethod
    def probe(worker, graph):
        from vllm_mpk.engines.vllm.worker.stock_kernels import probe_layers

        return probe_layers(worker.model_runner, graph)

    def test_right_scales_pass_however_the_weights_are_cut(self, worker, monkeypatch):
        whole = self.probe(worker, worker._decoder.graph)
        assert 0.01 < whole < probes.EXPERTS_LIMIT / 2  # The experts' rounding is all of it.
        monkeypatch.setattr("vllm_mpk.ir.tiled.SLAB_WEIGHTS", 100 * 256)
        assert self.probe(worker, worker._decoder.graph) == pytest.approx(whole, 1e-3)

    @pytest.mark.parametrize(
        ("name", "change", "layer"),
        [
            (O_PROJ, torch.t, "layers.1.self_attn.o_proj"),
            (O_PROJ, one_block_times(1.1), "layers.1.self_attn.o_proj"),
            (f"{GATE_UP}:gate:scales", lambda x: x.mT, EXPERTS),
            (f"{GATE_UP}:up:scales", lambda x: x.roll(1, 0), EXPERTS),
            (f"{DOWN}:runs:scales", lambda x: x.mT, EXPERTS),
            (f"{DOWN}:runs:scales", one_block_times(2), EXPERTS),
            (f"{ATTENTION}:key_scale", one_block_times(1.1), f"KV cache of {ATTENTION}"),
            (f"{ATTENTION}:value_scale", torch.ones_like, f"KV cache of {ATTENTION}"),
        ],
    )
    def test_a_wrong_scale_is_refused_by_its_layer(self, worker, name, change, layer):
        with pytest.raises(UnsupportedError, match=rf"{layer} differs from stock by \S+%"):
            self.probe(worker, changed(worker._decoder.graph, name, change))

    @pytest.mark.parametrize(
        "name", [O_PROJ, O_PROJ.removesuffix(":scales"), f"{GATE_UP}:up", f"{DOWN}:runs"]
    )
    def test_one_nan_is_refused_even_if_stock_reads_it_as_a_number(self, worker, name):
        """Marlin reads an FP8 NaN as 480, and so do some of our kernels."""

        def with_nan(x):
            return one_block_times(torch.nan)(x.float()).to(x.dtype)

        with pytest.raises(UnsupportedError, match=r"(o_proj|experts) gives NaN"):
            self.probe(worker, changed(worker._decoder.graph, name, with_nan))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("is_probed", "change", "figures"),
    [
        (True, torch.t, r"on a probe, \S+o_proj differs from stock by"),
        (False, lambda x: 2 * x, r"logits by [\d.]+% .* where stock's noise is [\d.]+%"),
    ],
    ids=["in the graph", "only in the kernel"],
)
def test_an_engine_refuses_one_layers_wrong_scales(
    is_probed, change, figures, tmp_path, monkeypatch
):
    from vllm_mpk.engines.vllm.worker import worker  # noqa: I001 (it must patch vLLM first)
    from vllm_mpk.engines.vllm.worker import start_up

    trace = worker.MpkWorker._trace
    monkeypatch.setattr(worker.MpkWorker, "_trace", lambda x: changed(trace(x), O_PROJ, change))
    if not is_probed:
        monkeypatch.setattr(start_up, "probe_layers", lambda *_: 0.0)
    path, _, _ = write(make_model(), tmp_path, "fp8-block")
    with pytest.raises(UnsupportedError, match=figures), running(path, **SHORT):
        pass


@pytest.mark.cpu
def test_stocks_noise_shows_even_if_no_block_fills(tmp_path):
    path, _, _ = write(make_model(), tmp_path, "compressed-channel")
    with running(path, **{**SHORT, "block_size": 128}) as engine:
        assert engine.status()["program"]["fp8_check"]["stock_noise"] > 0.03


@pytest.mark.cpu
def test_stocks_rounding_passes_where_the_fixed_limits_would_refuse_it(tmp_path, monkeypatch):
    """Sharp attention amplifies the rounding of activations and queries."""
    model, refusals = make_model(num_hidden_layers=4), []
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight *= 2

    def check_twice(*args):
        with pytest.raises(UnsupportedError, match="differs from stock") as refusal:
            run_check(*args[:4])  # The noise comes after these.
        refusals.append(refusal)
        return run_check(*args)

    monkeypatch.setattr("vllm_mpk.serving.start_up.checking.run_check", check_twice)
    path, _, _ = write(model, tmp_path, "fp8-static")
    with running(path, kv_cache_dtype="fp8", **SHORT) as engine:
        program = engine.status()["program"]
    assert refusals and program["self_check"]["logits"] > TYPICAL_LIMIT
    assert program["fp8_check"]["probes"] < 0.01 < program["fp8_check"]["stock_noise"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["compressed-block", pytest.param("compressed-tensor", marks=pytest.mark.cpu)]
)
def test_dummy_weights_pass(form, tmp_path):
    """vLLM's dummy FP8 weights amplify errors, and their scales have either sign."""
    model = dense_and_experts(num_hidden_layers=4, mlp_only_layers=[0], num_experts=16)
    path, _, _ = write(model, tmp_path, form)
    options = {"load_format": "dummy", "kv_cache_dtype": "fp8", **fp8_attention_options()}
    with running(path, **SHORT, **options) as engine:
        (graph,) = engine.llm.collective_rpc(lambda worker: worker._decoder.graph)
        assert (graph.weights[f"{ATTENTION}:key_scale"] == 1).all()
        with engine.counting() as counts:
            engine.generate(prompts(5), 3)
        assert counts == {"tokens": 2}
