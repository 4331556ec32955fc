"""`check` and `build` tell what a drafter gets, from configurations alone."""

import json

import pytest
from drafters import save_pair
from engines import ON_GPU, inspect_models_in_this_process, running
from speculation import NGRAM

from vllm_mpk.compiler import compile_programs
from vllm_mpk.engines.vllm import releases
from vllm_mpk.runtime.build import ROW_LIMITS, kernel_source
from vllm_mpk.targets.gpus import KNOWN

pytestmark = pytest.mark.skipif(ON_GPU, reason="it needs vLLM on its CPU platform")
GPU = KNOWN["h100"]


def dry_run(path, config):
    from vllm_mpk.engines.vllm.offline.dry_run import dry_run

    inspect_models_in_this_process()
    return dry_run(
        [
            path,
            "--dtype",
            "bfloat16",
            "--no-mpk-wide",
            "--no-mpk-prefill",
            "--speculative-config",
            json.dumps(config),
        ],
        GPU,
    )


@pytest.mark.parametrize(
    "method", ["eagle3", *(pytest.param(x, marks=pytest.mark.slow) for x in ("dflash", "ngram"))]
)
def test_a_dry_run_has_the_kernels_of_an_engine(method, tmp_path):
    pair = save_pair("eagle3" if method == "ngram" else method, tmp_path)
    config = NGRAM if method == "ngram" else pair.config(3)
    result = dry_run(pair.target, config)
    assert result.speculation == {"method": method, "drafts": 3, "verification_only": None}
    with running(pair.target, speculative_config=config, dtype="bfloat16") as engine:
        (decoders,) = engine.llm.collective_rpc(lambda worker: worker._supervisor.decoders)
    programs = [x for each in decoders for x in compile_programs(each.graph, GPU.sms, each.tuning)]
    ours, engines = (
        [kernel_source(x, ROW_LIMITS[0]) for x in xs] for xs in (result.programs, programs)
    )
    assert len(ours) == 4 and ours == engines
    assert result.weight_bytes == decoders[-1].graph.weight_bytes


def test_verification_only_is_told_with_its_cause(tmp_path):
    pair = save_pair("eagle3", tmp_path)
    causes = {
        "StandaloneARSpeculator": {**pair.config(), "method": "draft_model", "model": pair.target},
        "adaptive verification": pair.config(enable_adaptive_verification=True),
    }
    if releases.series() >= (0, 34):  # Before that, vLLM needs Arctic Inference for this method.
        causes["SuffixSpeculator"] = {"method": "suffix", "num_speculative_tokens": 3}
    for cause, config in causes.items():
        result = dry_run(pair.target, config)
        assert not result.causes and cause in result.speculation["verification_only"]
        assert len(result.programs) == 2 and "only verifies" in result.without_bursts[0]
