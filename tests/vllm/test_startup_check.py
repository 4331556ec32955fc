"""A wrong kernel is refused at start-up, and a stalled one fails the server by name."""

import re
import time
from contextlib import suppress
from dataclasses import replace

import httpx
import pytest
import torch
from engines import ON_GPU, prompts, running, save
from models import SPLIT_FROM, make_model, make_other
from rig import Rig
from servers import VLLM_MPK, serving

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler.program import Program
from vllm_mpk.ops.attention import Attention
from vllm_mpk.ops.merge import Merge
from vllm_mpk.ops.rotary import Rotary
from vllm_mpk.ops.sample import Sample
from vllm_mpk.runtime import decoder, kernel_build
from vllm_mpk.runtime.startup_check import run_check

# A body, and the constants that a toolchain might get wrong.
MISCOMPILES = {
    "scores": (Attention, {"scale": 1.0}),
    "angles": (Rotary, {"scale": 0.5}),
    "only long contexts": (Merge, {"split_from": 10**6}),
}


def miscompile(monkeypatch, kind, constants):
    """Both executors take their code from a program's variants."""
    compile_programs = kernel_build.compile_programs

    def wrong(program: Program):
        variants = (
            x._replace(body=replace(x.body, **constants)) if isinstance(x.body, kind) else x
            for x in program.variants
        )
        return replace(program, variants=tuple(variants))

    monkeypatch.setattr(
        kernel_build, "compile_programs", lambda *x: [*map(wrong, compile_programs(*x))]
    )


def check(device, model=None, spoil=lambda logits: logits):
    rig = Rig(model or make_model("qwen3", device)).start([SPLIT_FROM + 200, 5, 40, 0, 16])
    for row, past in enumerate(rig.pasts):
        rig.cache[:, rig.inputs.slots[row] // 16, :, past % 16] = rig.stock[row].kv[:, :, past]
    logits = torch.stack([run.logits[past] for run, past in zip(rig.stock, rig.pasts, strict=True)])
    caches = {str(i): decoder.LayerCache(*x.chunk(2, -1)) for i, x in enumerate(rig.cache)}
    return run_check(rig.decoder, caches, rig.inputs, {"logits": spoil(logits)}), rig.decoder


def test_a_right_kernel_passes_and_counts_nothing(device):
    errors, checked = check(device)
    assert max(errors.values()) < (0.05 if device == "cuda" else 1e-4)
    assert checked.tasks_run() == {"static": 0, "dynamic": 0}


def test_only_a_mixture_may_differ_in_a_quarter_of_the_rows():
    def negating(*rows):
        return lambda logits: logits.index_copy(0, torch.tensor(rows), -logits[list(rows)])

    errors, checked = check("cpu", make_other("mixtral"), negating(2))
    assert errors["logits"] == 2 and checked.experts_read() == 0
    for model, rows in ((make_other("mixtral"), (1, 2)), (make_model(), (2,))):
        with pytest.raises(UnsupportedError, match=r"200\.0% at worst"):
            check("cpu", model, negating(*rows))


@pytest.mark.parametrize(("kind", "constants"), MISCOMPILES.values(), ids=MISCOMPILES)
def test_a_wrong_kernel_is_refused_with_the_figures(device, kind, constants, monkeypatch):
    miscompile(monkeypatch, kind, constants)
    with pytest.raises(UnsupportedError, match=r"differs from stock in logits by [\d.]+%"):
        check(device)


def test_kv_that_is_not_written_is_refused(monkeypatch):
    run = Attention.run

    def without_slots(body, tile, rows, tensors):
        run(body, tile, [row._replace(slot=-1) for row in rows], tensors)

    monkeypatch.setattr(Attention, "run", without_slots)
    with pytest.raises(UnsupportedError, match=r"logits by 0\.0% .* kv by 100\.0%"):
        check("cpu")


def test_a_wrong_token_is_refused(monkeypatch):
    monkeypatch.setattr(
        Sample,
        "run",
        lambda _, tile, rows, x: [r.sampled.append(1) for r in rows[tile.part :: tile.parts]],
    )
    with pytest.raises(UnsupportedError, match="greedy tokens"):
        check("cpu")


@pytest.mark.smoke
@pytest.mark.every_release
def test_an_engine_refuses_a_wrong_kernel_or_serves_on_stock(tmp_path, monkeypatch):
    path = save(make_model("qwen3"), tmp_path)
    miscompile(monkeypatch, *MISCOMPILES["only long contexts"])
    with pytest.raises(UnsupportedError, match=r"check failed.*--mpk-fallback"), running(path):
        pass
    with running(path, {"fallback": True}) as engine:
        with engine.counting() as counts:
            requests = engine.generate(prompts(20), 4)
        assert counts == {"unsupported": 3} and "check failed" in engine.status()["declined"]
        assert engine.error(requests) <= 1


def test_the_check_waits_for_the_final_kv_cache(tmp_path, monkeypatch):
    from vllm_mpk.engines.vllm.worker import worker

    warm_up = worker.Worker.compile_or_warm_up_model

    def warm_up_an_extensible_cache(self):
        times = warm_up(self)
        vars(self.cache_config)["enable_extensible_kv_cache"] = True
        return times

    monkeypatch.setattr(worker.Worker, "compile_or_warm_up_model", warm_up_an_extensible_cache)
    monkeypatch.setattr(worker.Worker, "extend_kv_cache", lambda *_: None, raising=False)
    with running(save(make_model("qwen3"), tmp_path)) as engine:
        assert "self_check" not in engine.status()["program"]
        engine.llm.collective_rpc("extend_kv_cache", args=(0,))
        assert engine.status()["program"]["self_check"]["logits"] < 0.05
        assert engine.error(engine.generate(prompts(9), 3)) <= 1 < engine.status()["tokens"]


def test_an_untested_attention_back_end_is_declined_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_mpk.engines.vllm.support.ATTENTION_BACKENDS", ())
    cause = f"back end {'FLASH_ATTN' if ON_GPU else 'CPU_ATTN'} is untested"
    with pytest.raises(UnsupportedError, match=cause), running(save(make_model(), tmp_path)):
        pass


@pytest.mark.slow
@pytest.mark.traps
def test_a_dropped_signal_fails_health_by_name_and_sends_no_token(tmp_path):
    path = save(make_model("qwen3", dtype=torch.bfloat16), tmp_path / "model")
    flags = (
        "--max-model-len 128 --kv-cache-memory-bytes 50000000 -cc.mode=0 --mpk-force "
        "--gpu-memory-utilization 0.02 --worker-extension-cls extensions.Saboteur --no-mpk-wide "
        "--no-mpk-prefill"
    )
    request = {"prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    command = [*VLLM_MPK, "serve", path, *flags.split()]
    with (
        (tmp_path / "log").open("w") as log,
        serving(command, log, VLLM_SERVER_DEV_MODE="1") as client,
    ):
        (good,) = client.post("/v1/completions", json=request).json()["choices"]
        client.post("/collective_rpc", json={"method": "drop_signal"}).raise_for_status()
        answer = client.post("/v1/completions", json={**request, "stream": True}).text
        time.sleep(1)
        with suppress(httpx.TransportError):  # the server may be gone already
            assert client.get("/health").is_server_error
    sent = re.findall(r'"token_ids":\[(.*?)\]', answer)
    assert sent in ([], [str(good["token_ids"][0])])  # at most the prefill's
    assert '"error"' in answer
    named = r"KernelTimeoutError: The megakernel timed out: SM \d+ waited for event \d+, which"
    assert re.search(named, (tmp_path / "log").read_text())
