"""Mixtures of experts in real engines."""

import four_bit_engines
import pytest
import torch
from engines import FEW, ON_GPU, logits_of, prompts, reload, running, save
from models import MIXTURES, error_ratio, is_clear, make_other, recording_routers

from vllm_mpk import UnsupportedError

pytestmark = pytest.mark.every_release
on_cpu = pytest.mark.skipif(ON_GPU, reason="stock's own kernels would need FlashInfer")


@pytest.fixture(autouse=True)
def v2_runner(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")  # on 0.26 it is not the default for these


def assert_matches(engine, rows=24 if ON_GPU else 4):
    """A decode step after the same prefill on both paths, so that both read the same KV."""
    batch = prompts(*range(20, 20 + rows))
    runner = engine.llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.model_runner
    engine.enable(False)
    with recording_routers(runner.get_model()) as recorded:
        on_stock = engine.generate(batch, 2)
    order = runner.input_buffers.positions[:rows].argsort()
    top_k, dtype = (
        engine.llm.model_config.hf_config.num_experts_per_tok,
        engine.llm.model_config.dtype,
    )
    decoded = [logits[order] for logits in recorded if len(logits) == rows]
    clear = torch.stack([is_clear(logits, top_k, dtype) for logits in decoded]).all(0).cpu()
    print(f"{(~clear).sum()} of {rows} rows are left out as near ties")

    engine.enable(True)
    engine.llm.reset_prefix_cache()
    with engine.counting() as counts:
        requests = engine.generate(batch, 2)
    assert counts == {"tokens": rows} and clear.sum() >= rows / 4
    ours, stock = (torch.stack([logits_of(x)[1] for x in run]) for run in (requests, on_stock))
    exact = torch.stack([logits[1] for logits in engine.exact_logits(requests)])
    assert error_ratio(ours[clear], exact[clear], stock[clear] if ON_GPU else None) <= 1


@pytest.mark.smoke
@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_matches_in_vllm(name, tmp_path):
    from vllm import SamplingParams

    path = save(make_other(name, fresh_class=True), tmp_path)
    options = {"max_model_len": 64, "enforce_eager": True, "compilation_config": None}
    with running(path, {"max_burst": 4}, **options) as engine:
        assert_matches(engine)
        assert engine.status()["experts"] > 0

        engine.llm.reset_prefix_cache()
        (stepped,) = engine.generate(prompts(30), 12)
        engine.llm.reset_prefix_cache()
        sampling = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
        (burst,) = engine.llm.generate({"prompt_token_ids": prompts(30)[0]}, sampling)
        assert burst.outputs[0].token_ids == stepped.outputs[0].token_ids
        assert max(engine.status()["bursts"]) > 1


@pytest.mark.slow
def test_gpt_oss_matches_in_mxfp4_and_reloads(tmp_path):
    """On Hopper, stock's Triton kernel drops weights unless 64 divides the hidden size."""
    model = make_other("gpt_oss", fresh_class=True, hidden_size=320)
    first, second = (four_bit_engines.write_gpt_oss(model, tmp_path / str(x), x) for x in (0, 1))
    with running(first[0], dtype="bfloat16", max_model_len=64, **FEW) as engine:
        graph = four_bit_engines.worker_of(engine)._decoder.graph
        assert four_bit_engines.formats_of(graph) == {"Plain", "Mxfp4"}
        four_bit_engines.assert_matches(engine, first[1])
        reload(engine, second[0])
        four_bit_engines.assert_matches(engine, second[1])


def load_in_the_order_of(backend, monkeypatch):
    """vLLM's own code reorders the weights, as it does for that back end."""
    from vllm.model_executor.layers.fused_moe.oracle import unquantized

    from vllm_mpk.engines.vllm.worker.cpu import moe

    if not (backend := getattr(unquantized.UnquantizedMoeBackend, backend, None)):
        pytest.skip("this release has no such back end")

    def reorder(method, layer):
        method.unquantized_backend = backend
        if backend.name != "FLASHINFER_TRTLLM":  # which needs FlashInfer for it
            before = layer.w13_weight.data
            layer.w13_weight.data, _ = unquantized.convert_to_unquantized_kernel_format(
                backend, layer.moe_config, before, layer.w2_weight
            )
            assert torch.equal(before, layer.w13_weight) == (backend.name == "TRITON")

    monkeypatch.setattr(moe.UnquantizedFusedMoEMethod, "process_weights_after_loading", reorder)


@on_cpu
@pytest.mark.parametrize("backend", ["TRITON", "FLASHINFER_CUTLASS", "FLASHINFER_CUTEDSL"])
def test_each_back_ends_weight_order_matches(backend, tmp_path, monkeypatch):
    load_in_the_order_of(backend, monkeypatch)
    with running(save(make_other("qwen3_moe"), tmp_path)) as engine:
        assert_matches(engine, rows=3)


@on_cpu
def test_an_unknown_weight_order_is_declined_by_name(tmp_path, monkeypatch):
    load_in_the_order_of("FLASHINFER_TRTLLM", monkeypatch)
    path = save(make_other("qwen3_moe"), tmp_path)
    with pytest.raises(UnsupportedError, match="back end FLASHINFER_TRTLLM"), running(path):
        pass


@pytest.mark.gpu
@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
@pytest.mark.parametrize("experts", [60, 128])
def test_vllm_also_gives_an_exact_tie_to_the_lower_expert(experts, scores):
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    logits = torch.randint(-6, 7, (64, experts), generator=torch.Generator().manual_seed(0))
    logits = logits.to("cuda", torch.bfloat16)
    _, ids, _ = fused_topk(logits, logits, 8, True, scoring_func=scores)
    assert torch.equal(ids.long(), logits.argsort(dim=-1, descending=True, stable=True)[:, :8])
