"""FP8 KV caches in real engines. The truth is transformers, with its keys and values rounded."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from bursts import bursting, expecting_bursts, generate, seen, single_stepped
from engines import FEW, ON_GPU, inspect_models_in_this_process, logits_of, prompts, running, save
from fp8_engines import unrounded_activations, write
from harness.checkpoints import write_fp8
from harness.fp8_attention import fp8_attention_options
from models import SPLIT_FROM, make_model, make_other, rms
from transformers import AttentionInterface

from vllm_mpk.engines.vllm import releases
from vllm_mpk.runtime.build import kernel_source
from vllm_mpk.targets.gpus import KNOWN

TRITON = {"attention_backend": "TRITON_ATTN"}
ONES = [(1.0, 1.0)] * 2
SCALARS = [(0.031, 0.013), (0.017, 0.043)]
PER_HEAD = [
    (torch.tensor([0.031, 0.011]), torch.tensor([0.013, 0.057])),
    (torch.tensor([0.017, 0.073]), torch.tensor([0.043, 0.012])),
]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")


def with_scales(folder, form, scales, seed=0):
    """Returns a checkpoint with FP8 weights and these scales, and the truth's checkpoint."""
    path, _, truth = write(make_model(), folder, form, seed)
    write_fp8(folder / "source", path, form, scales)
    return path, truth


@contextmanager
def stock_rounding_only_kv():
    """On a CPU, stock then computes the truth itself, and so writes the true KV for a prompt."""
    from vllm_mpk.engines.vllm.worker.cpu import attention

    with unrounded_activations(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_unscaled_queries", lambda queries, layer: queries)
        patch.setattr(attention, "_rounded_weights", lambda weights: weights)
        yield


@contextmanager
def rounding_kv(scales):
    """transformers then attends to keys and values as an FP8 cache gives them back."""
    attend = AttentionInterface()["sdpa"]

    def rounded(x, scale):
        scale = torch.as_tensor(scale).view(-1, 1, 1)
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    def attend_to_rounded(module, query, key, value, *args, **options):
        if pair := scales[module.layer_idx]:
            key, value = map(rounded, (key, value), pair)
        return attend(module, query, key, value, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(AttentionInterface._global_mapping, "sdpa", attend_to_rounded)
        yield


def median_error(engine, requests, scales):
    """Even in float32 a rare value rounds the other way, which shows in that row."""
    with rounding_kv(scales):
        exact = torch.cat([*engine.exact_logits(requests)])
    return (rms(torch.cat([*map(logits_of, requests)]) - exact) / rms(exact)).median()


def assert_shares_kv_with_stock(engine, scales):
    """Stock prefills and the megakernel decodes. Stock then goes on from all of that KV."""
    # On a GPU, stock's own rounding gives about 6% in the median row, and 12% in a row of its own.
    limit, stock_limit = (0.15, 0.35) if ON_GPU else (2e-3, 0.02)
    engine.llm.reset_prefix_cache()
    with nullcontext() if ON_GPU else stock_rounding_only_kv():
        for lengths, tokens in (((2, 14), 5), ((SPLIT_FROM + 14,), 4)):
            with engine.counting() as counts:
                requests = engine.generate(prompts(*lengths), tokens)
            assert counts == {"tokens": len(lengths) * (tokens - 1)}
            assert median_error(engine, requests, scales) < limit
            last = requests[-1]
            whole = [*last.prompt_token_ids, *last.outputs[0].token_ids]
            (again,) = engine.generate([whole], 1)
            if engine.llm.llm_engine.vllm_config.cache_config.block_size == 16:
                assert again.num_cached_tokens > len(last.prompt_token_ids)
            assert median_error(engine, [again], scales) < stock_limit


def assert_bursts_match(engine):
    """The tokens fill further blocks, which vLLM may zero first."""
    with expecting_bursts(engine):
        burst = generate(engine, prompts(28), max_tokens=12, temperature=0)
    assert seen(burst) == seen(single_stepped(engine, prompts(28), max_tokens=12, temperature=0))


def cache_dtypes(engine):
    (graph,) = engine.llm.collective_rpc(lambda worker: worker._decoder.graph)
    return [graph.kv_dtype(x.layer) == torch.float8_e4m3fn for x in graph.attentions]


@pytest.mark.smoke
def test_a_checkpoints_scales_for_each_head_are_used_and_reloaded(tmp_path):
    """The checkpoint itself asks for the FP8 cache."""
    path, truth = with_scales(tmp_path / "first", "compressed-channel", PER_HEAD)
    with bursting(path, False, max_model_len=512, **FEW, **fp8_attention_options()) as engine:
        engine.path = truth
        assert cache_dtypes(engine) == [True, True]
        assert_shares_kv_with_stock(engine, PER_HEAD)
        assert_bursts_match(engine)
        if releases.series() < (0, 36):  # vLLM's own reload raises an error at these scales.
            return
        path, engine.path = with_scales(
            tmp_path / "second", "compressed-channel", PER_HEAD[::-1], 1
        )
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
        assert_shares_kv_with_stock(engine, PER_HEAD[::-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "options"),
    [
        pytest.param("fp8-static", {"kv_cache_dtype": "fp8", **TRITON}, marks=pytest.mark.gpu),
        pytest.param("fp8-static", {"kv_cache_dtype": "fp8"}, marks=pytest.mark.cpu),
        pytest.param("modelopt-tensor", {}, marks=pytest.mark.cpu),
    ],
)
def test_a_checkpoints_scalar_scales_are_used_and_reloaded(form, options, tmp_path):
    path, truth = with_scales(tmp_path / "first", form, SCALARS)
    with running(path, block_size=16, **options) as engine:
        engine.path = truth
        assert_shares_kv_with_stock(engine, SCALARS)
        path, engine.path = with_scales(tmp_path / "second", form, SCALARS[::-1], 1)
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
        assert_shares_kv_with_stock(engine, SCALARS[::-1])


def test_a_skipped_layer_keeps_its_dtype_beside_16_bit_weights(tmp_path):
    options = {
        "kv_cache_dtype": "fp8_e4m3",
        "kv_cache_dtype_skip_layers": ["0"],
        **fp8_attention_options(),
    }
    with bursting(
        save(make_model("llama"), tmp_path), True, max_model_len=512, **FEW, **options
    ) as engine:
        assert cache_dtypes(engine) == [False, True]
        assert_shares_kv_with_stock(engine, [None, (1.0, 1.0)])
        assert_bursts_match(engine)


@pytest.mark.slow
@pytest.mark.cpu
def test_windows_in_several_groups_match(tmp_path):
    path = save(make_other("gemma3_text", head_dim=64), tmp_path)
    with running(path, kv_cache_dtype="fp8") as engine, stock_rounding_only_kv():
        assert median_error(engine, engine.generate(prompts(22, 60), 5), ONES * 2) < 2e-3


@pytest.mark.alone
@pytest.mark.gpu
def test_an_engine_that_slept_has_its_scales(tmp_path):
    path, truth = with_scales(tmp_path, "compressed-channel", PER_HEAD)
    with running(path, enable_sleep_mode=True, **fp8_attention_options()) as engine:
        engine.path = truth
        engine.llm.sleep(2)
        engine.llm.wake_up()
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
        assert_shares_kv_with_stock(engine, PER_HEAD)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="vLLM itself refuses more ranks than there are GPUs")
@pytest.mark.parametrize("cut", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_each_worker_has_the_scales_of_its_own_heads_and_layers(cut, tmp_path):
    """Other processes run stock, whose rounding of a short prompt is all that is left."""
    path, truth = with_scales(tmp_path, "compressed-channel", PER_HEAD)
    with running(path, max_model_len=64, max_num_seqs=8, **{cut: 2}) as engine:
        engine.path = truth
        with engine.counting() as counts:
            requests = engine.generate(prompts(2), 9)
        assert counts == {"tokens": 8} and median_error(engine, requests, PER_HEAD) < 0.1


@pytest.mark.skipif(ON_GPU, reason="it needs vLLM on its CPU platform, as the command has it")
class TestDryRun:
    @staticmethod
    def of(path, flags=""):
        from vllm_mpk.engines.vllm.offline.dry_run import dry_run

        inspect_models_in_this_process()
        return dry_run([path, *flags.split()], KNOWN["h100"])

    def test_the_floor_and_the_kernels_follow_each_layers_dtype(self, tmp_path):
        path = save(make_model(dtype=torch.bfloat16), tmp_path)
        fp8 = "--kv-cache-dtype fp8"
        runs = [self.of(path, x) for x in ("", fp8, f"{fp8} --kv-cache-dtype-skip-layers 1")]
        assert [x.position_bytes for x in runs] == [256 * size for size in (4, 2, 3)]
        assert len({kernel_source(x.programs[0], 8) for x in runs}) == 3

    @pytest.mark.parametrize("form", ["compressed-channel", "modelopt-tensor"])
    def test_a_checkpoint_can_ask_for_it_and_a_flag_overrides_that(self, form, tmp_path):
        source, path = save(make_model(dtype=torch.bfloat16), tmp_path / "source"), str(tmp_path)
        write_fp8(source, path, form, PER_HEAD if form == "compressed-channel" else SCALARS)
        runs = [self.of(path, flags) for flags in ("", "--kv-cache-dtype bfloat16")]
        assert [x.position_bytes for x in runs] == [512, 1024]

    @pytest.mark.parametrize(
        ("flags", "cause"),
        [
            *((x, f"dtype is {x}") for x in ("fp8_e5m2", "fp8_per_token_head", "nvfp4")),
            ("fp8 --kv-cache-dtype-skip-layers sliding_window", "blocks of several sizes"),
        ],
    )
    def test_other_caches_are_declined_by_name(self, flags, cause, tmp_path):
        path = save(make_other("gemma3_text", dtype=torch.bfloat16, head_dim=64), tmp_path)
        (found,) = self.of(path, f"--kv-cache-dtype {flags}").causes
        assert cause in found
