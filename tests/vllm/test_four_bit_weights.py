"""4-bit weights in real engines."""

import weakref

import pytest
import torch
from bursts import bursting, expecting_bursts, generate, seen, single_stepped
from drafters import save_pair
from emulator import emulating
from engines import ON_GPU, assert_wakes_whole, prompts, reload, running
from four_bit_engines import assert_matches, formats_of, worker_of, write
from fp8_engines import dense_and_experts
from harness import checkpoint_files, four_bit
from harness.fp8_attention import fp8_attention_options
from harness.stock_kernels import four_bit_options
from models import make_model, make_other
from speculation import (
    GREEDY,
    acceptance,
    assert_partly_accepted,
    in_rounds,
    speculating,
    verified,
)

from vllm_mpk import UnsupportedError
from vllm_mpk.ops.dequantize import Quantized

on_cpu = pytest.mark.skipif(ON_GPU, reason="it changes the stand-ins, or needs Marlin")
slow, cpu = pytest.mark.slow, pytest.mark.cpu
SHORT = {"max_model_len": 64, "max_num_seqs": 4}


@pytest.fixture(autouse=True)
def v2_runner(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")


def case(form, formats, *marks):
    return pytest.param(form, {"Plain", *formats.split()}, marks=marks, id=form)


def bytes_outside_the_model(engine):
    """Counts the memory that the kernel reads, and that is in none of the model's tensors."""
    worker = worker_of(engine)
    model, weights = worker.model_runner.get_model(), worker._decoder.graph.weights
    names = worker._decoder.executors[0].program.externals
    bound = (weights[x].untyped_storage() for x in names if x in weights)
    own = {x.untyped_storage().data_ptr() for x in (*model.parameters(), *model.buffers())}
    return sum({x.data_ptr(): x.nbytes() for x in bound if x.data_ptr() not in own}.values())


@pytest.mark.parametrize(
    ("form", "formats"),
    [
        case("awq-128", "MacheteGroups128Zeros Int4Groups128Zeros", cpu, pytest.mark.every_release),
        case("gptq-128", "MacheteGroups128 Int4Groups128", cpu, slow),
        case("gptq-channel", "MacheteRows Int4Groups128", cpu, slow),
        case("awq-32", "Int4Groups32Zeros", cpu, slow),
        case("w4a16-128", "MacheteGroups128 Int4Groups128", slow, pytest.mark.smoke),
        case("w4a16-32", "Int4Groups32", cpu, slow),
        case("w4a16-zeros-64", "MacheteGroups64Zeros Int4Groups64Zeros", cpu, slow),
        case("w4a16-zeros-channel", "MacheteRowsZeros", cpu, slow),
        case("nvfp4-modelopt", "Nvfp4"),
        case("nvfp4-compressed", "Nvfp4", cpu, slow),
        case("nvfp4a16-compressed", "Nvfp4", cpu, slow),
        case("mxfp4", "Mxfp4"),
        case("mxfp4-compressed", "Mxfp4", cpu, slow),
    ],
)
def test_each_4_bit_form_matches_bursts_and_reloads(form, formats, tmp_path, monkeypatch):
    if form.startswith("gptq"):  # Only so can vLLM itself reload GPTQ.
        monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    path, options, truth = write(dense_and_experts(), tmp_path / "first", form)
    with bursting(path, False, max_num_seqs=4, **options) as engine:
        assert formats_of(worker_of(engine)._decoder.graph) == formats
        copied = engine.status()["program"].get("copied_bytes", {})
        assert copied.get("four_bit", 0) == bytes_outside_the_model(engine)
        assert_matches(engine, truth)
        with expecting_bursts(engine):
            burst = generate(engine, prompts(9), max_tokens=9, temperature=0)
        assert seen(burst) == seen(single_stepped(engine, prompts(9), max_tokens=9, temperature=0))

        path, _, truth = write(dense_and_experts(), tmp_path / "second", form, 1)
        reload(engine, path)
        assert_matches(engine, truth)


@slow
@pytest.mark.parametrize("form", [pytest.param("w4a16-128", marks=cpu), "awq-64"])
def test_machetes_tensors_are_all_that_a_dense_model_needs(form, tmp_path, caplog_vllm):
    """The LM head is in 4 bits too, and AWQ's usual dtype is float16."""
    path, options, truth = write(make_model(vocab_size=1024), tmp_path, form, keep="^$")
    dtype = "float16" if form == "awq-64" else "bfloat16"
    with running(path, dtype=dtype, **SHORT, **options) as engine:
        assert_matches(engine, truth)
        assert bytes_outside_the_model(engine) == 0
        assert "copied_bytes" not in engine.status()["program"]
    assert "Of 9 layers in 4 bits, 9 are read in place" in caplog_vllm.text


@on_cpu
@pytest.mark.parametrize("mode", ["direct", pytest.param("layerwise", marks=slow)])
def test_a_copy_has_the_bias_from_before_the_repack(mode, tmp_path, monkeypatch, caplog_vllm):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    first, second = (write(make_model("qwen2"), tmp_path / str(x), "w4a16-128", x) for x in (0, 1))
    with running(first[0], linear_backend="marlin", **SHORT) as engine:
        assert_matches(engine, first[2])
        reload(engine, second[0])
        assert_matches(engine, second[2])
    weights = 2 * 256 * (512 + 256 + 3 * 512)
    size = weights / 2 + weights / 128 * 4
    assert f"0 are read in place, and 8 from a copy of {size / 1e6:.1f} MB" in caplog_vllm.text


@slow
@cpu
@pytest.mark.parametrize("form", ["gptq-128", "awq-128"])
def test_experts_that_vllm_lays_out_for_triton_match(form, tmp_path, monkeypatch):
    if not ON_GPU:  # vLLM would refuse AWQ for a device with no compute capability.
        monkeypatch.setattr(
            "vllm.model_executor.layers.quantization.auto_awq.AutoAWQConfig.get_min_capability",
            lambda *_: -1,
        )
    path, _, truth = write(dense_and_experts(), tmp_path, form)
    options = {"moe_backend": "triton"} if ON_GPU else {}
    with running(path, quantization="moe_wna16", **SHORT, **options) as engine:
        experts = worker_of(engine).model_runner.get_model().model.layers[0].mlp.experts
        assert experts.routed_experts.w13_qweight.dtype == torch.uint8
        assert_matches(engine, truth)


@slow
@cpu
@pytest.mark.parametrize(
    ("family", "form", "options"),
    [
        ("llama", "gptq-128", {}),  # vLLM runs transformers' model.
        ("qwen3", "awq-128", {"enable_lora": True, "max_lora_rank": 8}),
        ("mixtral", "nvfp4-modelopt", {}),
    ],
)
def test_4_bit_layers_are_found_in_other_models(family, form, options, tmp_path):
    model = make_other(family) if family == "mixtral" else make_model(family)
    path, _, truth = write(model, tmp_path, form)
    with running(path, **SHORT, **options) as engine:
        assert formats_of(worker_of(engine)._decoder.graph) > {"Plain"}
        assert_matches(engine, truth)


@on_cpu
@slow
def test_the_kernels_own_source_reads_an_engines_tensors(tmp_path):
    path, _, truth = write(dense_and_experts(), tmp_path, "w4a16-zeros-128")
    with emulating(), running(path, {"pack_weights": True}, dtype="bfloat16", **SHORT) as engine:
        assert_matches(engine, truth)


@on_cpu
@slow
def test_a_back_end_may_pad_experts_but_not_their_hidden_size(tmp_path, monkeypatch):
    from vllm_mpk.engines.vllm.worker import cpu  # noqa: F401, I001 (it must patch vLLM first)
    from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod

    path, _, truth = write(dense_and_experts(), tmp_path, "mxfp4")
    monkeypatch.setattr(Mxfp4MoEMethod, "maybe_roundup_sizes", lambda *_, **__: (256, 320))
    with running(path, **SHORT) as engine:
        assert_matches(engine, truth)
    monkeypatch.setattr(Mxfp4MoEMethod, "maybe_roundup_sizes", lambda *_, **__: (512, 256))
    with pytest.raises(UnsupportedError, match="hidden size padded to 512"), running(path, **SHORT):
        pass


@on_cpu
class TestAnotherLayout:
    @pytest.fixture
    def checkpoint(self, tmp_path, monkeypatch):
        """Stock's kernel swaps two of a lane's words, and its tensors have Machete's shapes."""
        from vllm_mpk.engines.vllm.worker.cpu import four_bit as stand_in

        def swapped(*shape, order=stand_in.machete_order):
            return order(*shape).view(-1, 4, 8)[:, [0, 1, 3, 2]].flatten()

        monkeypatch.setattr(stand_in, "machete_order", swapped)
        return write(make_model(num_hidden_layers=1), tmp_path, "awq-128")

    def test_a_wrong_layout_is_caught_and_gets_a_copy(self, checkpoint):
        with running(checkpoint[0], **SHORT) as engine:
            assert formats_of(worker_of(engine)._decoder.graph) == {"Int4Groups128Zeros", "Plain"}
            assert_matches(engine, checkpoint[2])

    def test_stocks_own_kernel_would_show_it_too(self, checkpoint, monkeypatch):
        monkeypatch.setattr("vllm_mpk.engines.vllm.worker.four_bit._reads_back", lambda *_: True)
        with (
            pytest.raises(UnsupportedError, match=r"on a probe, \S+qkv_proj differs from stock"),
            running(checkpoint[0], **SHORT),
        ):
            pass

    @slow
    def test_dummy_weights_prove_as_much(self, checkpoint, monkeypatch):
        """vLLM leaves their codes unset, and fresh memory is often all zeros."""
        from vllm.model_executor.model_loader import dummy_loader

        def fill(tensor, *args, stock=dummy_loader.initialize_single_dummy_weight, **kwargs):
            stock(tensor.data.zero_(), *args, **kwargs)

        monkeypatch.setattr(dummy_loader, "initialize_single_dummy_weight", fill)
        with running(checkpoint[0], load_format="dummy", **SHORT) as engine:
            assert engine.status()["program"]["copied_bytes"]


def edit(path, change):
    change(tensors := checkpoint_files.read(path))
    checkpoint_files.write(path, edited := f"{path}-edited", tensors)
    return edited


@slow
def test_nvfp4_may_have_scales_that_marlin_takes_for_zero(tmp_path):
    """A nearly dead neuron has such scales."""

    def with_subnormal_scales(tensors):
        tensors["model.layers.0.mlp.up_proj.weight_scale"].view(torch.uint8)[3] = 7

    path, options, _ = write(make_model(num_hidden_layers=1), tmp_path, "nvfp4-modelopt")
    with running(edit(path, with_subnormal_scales), **SHORT, **options) as engine:
        with engine.counting() as counts:
            engine.generate(prompts(5), 3)
        assert counts == {"tokens": 2}


@on_cpu
@slow
def test_gptq_experts_may_have_undeclared_biases_only_of_zero(tmp_path):
    path, _, truth = write(dense_and_experts(), tmp_path, "gptq-128")

    def with_biases(value):
        names = (f"model.layers.0.mlp.experts.{i}.down_proj.bias" for i in range(4))
        return edit(path, lambda x: x.update({y: torch.full((256,), value) for y in names}))

    with running(with_biases(0.0), **SHORT) as engine:
        assert_matches(engine, truth)
    with (
        pytest.raises(UnsupportedError, match="experts has biases in its checkpoint"),
        running(with_biases(0.01), **SHORT),
    ):
        pass


@on_cpu
class TestAnUpdateInTheKernelsLayout:
    CODES = "model.layers.0.mlp.down_proj.weight_packed"

    @pytest.fixture
    def engine(self, tmp_path):
        path, _, _ = write(make_model(num_hidden_layers=1), tmp_path, "w4a16-32")
        with running(path, **SHORT) as engine:
            yield engine

    @torch.no_grad()
    def update(self, engine, name):
        weight = worker_of(engine).model_runner.get_model().get_parameter(name)
        engine.llm.collective_rpc(
            "reload_weights", args=([(name, weight.roll(1, -1))], None, False)
        )
        with engine.counting() as counts:
            engine.generate(prompts(5), 3)
        return counts

    def test_an_update_that_bypasses_the_repack_leaves_the_steps_to_stock(self, engine):
        assert self.update(engine, "model.norm.weight") == {"tokens": 2}
        assert self.update(engine, self.CODES) == {"unsupported": 2}
        assert "in their kernel's layout" in engine.status()["declined"]

    @slow
    def test_it_is_seen_after_a_reload_that_the_worker_did_not_hear_of(self, engine):
        engine.llm.collective_rpc(lambda worker: worker.model_runner.reload_weights())
        assert self.update(engine, self.CODES) == {"unsupported": 2}

    @slow
    def test_it_does_not_bring_back_a_copy_that_sleep_discarded(self, engine):
        """Older releases of vLLM keep nothing of the weights' pool at level 2."""
        weights = worker_of(engine)._decoder.graph.weights
        next(x for name, x in weights.items() if name.endswith(":Int4Groups32")).zero_()
        assert self.update(engine, "model.norm.weight") == {"unsupported": 2}


@on_cpu
@slow
def test_copies_leave_room_for_vllms_own_repack(tmp_path, monkeypatch):
    """It needs more memory than a copy does, so it would be the first to find none."""
    from vllm.model_executor.kernels.linear import MarlinLinearKernel

    from vllm_mpk.engines.vllm.worker import cpu  # noqa: F401 (it must patch vLLM first)

    copies = weakref.WeakSet()

    def counted(*args, copy=Quantized.int4):
        copies.add(made := copy(*args))
        return made

    def repack(kernel, layer, stock=MarlinLinearKernel.process_weights_after_loading):
        if len(copies) == 2:
            raise torch.OutOfMemoryError
        stock(kernel, layer)

    monkeypatch.setattr(Quantized, "int4", counted)
    monkeypatch.setattr(MarlinLinearKernel, "process_weights_after_loading", repack)
    monkeypatch.setattr(
        "vllm_mpk.engines.vllm.worker.repacking.free_bytes", lambda _: (2 - len(copies)) << 30
    )
    path, _, truth = write(make_model(num_hidden_layers=1), tmp_path, "w4a16-32")
    with running(path, {"fallback": True}, **SHORT) as engine:
        assert "the GPU has no room" in engine.status()["declined"]
        engine.path = truth
        assert engine.error(engine.generate(prompts(5), 2)) <= 1


@on_cpu
def test_a_copy_that_does_not_fit_is_declined_and_stock_gets_the_memory(tmp_path, monkeypatch):
    made = []

    def until_full(*args, copy=Quantized.int4):
        if len(made) == 2:
            raise torch.OutOfMemoryError
        made.append(copy(*args))
        return made[-1]

    monkeypatch.setattr(Quantized, "int4", until_full)
    path, _, truth = write(make_model(num_hidden_layers=1), tmp_path, "w4a16-32")
    with running(path, {"fallback": True}, **SHORT) as engine:
        assert "the GPU has no room" in engine.status()["declined"]
        assert worker_of(engine)._copies.sizes == {}
        engine.path = truth
        assert engine.error(engine.generate(prompts(5), 2)) <= 1


@on_cpu
@slow
def test_a_copy_that_takes_the_kv_caches_place_stops_start_up(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_mpk.engines.vllm.worker.weight_copies.free_bytes", lambda _: 1 << 20)
    path, _, _ = write(make_model(num_hidden_layers=1), tmp_path, "w4a16-32")
    message = r"a copy of 0\.\d MB, .* leaves no room for the KV cache"
    with pytest.raises(UnsupportedError, match=message), running(path, **SHORT):
        pass


@slow
@cpu
def test_4_bit_weights_and_fp8_kv_take_a_drafter(tmp_path):
    pair = save_pair("dflash", tmp_path, hidden_size=256, num_attention_heads=4)
    four_bit.write_checkpoint(pair.target, path := tmp_path / "4-bit", "w4a16-128")
    options = {"kv_cache_dtype": "fp8", **fp8_attention_options(), **four_bit_options("w4a16-128")}
    with speculating(str(path), pair.config(5), **options) as engine:
        with acceptance(engine) as counts:
            made = [x(engine, prompts(13), max_tokens=20, **GREEDY) for x in (verified, in_rounds)]
        assert_partly_accepted(counts)
        assert seen(made[0]) == seen(made[1])
        assert "MacheteGroups128" in formats_of(worker_of(engine)._supervisor.rounds.graph)


@pytest.mark.alone
@pytest.mark.gpu
def test_copies_of_4_bit_weights_sleep_and_wake(tmp_path):
    first, second = (write(dense_and_experts(), tmp_path / str(x), "w4a16-128", x) for x in (0, 1))
    with running(first[0], enable_sleep_mode=True, **first[1]) as engine:
        assert_wakes_whole(engine, assert_matches, first[2], second[0], second[2])
