"""FP8 weights in real engines."""

from functools import partial

import pytest
import torch
from bursts import bursting, expecting_bursts, generate, seen, single_stepped
from engines import FEW, ON_GPU, assert_wakes_whole, prompts, reload, running
from fp8_engines import assert_beats_stock, assert_matches, dense_and_experts, write
from harness import checkpoints
from harness.checkpoints import FORMS
from models import make_model, make_other
from safetensors.torch import load_file, save_file

from vllm_mpk import UnsupportedError
from vllm_mpk.engines.vllm import releases

on_cpu = pytest.mark.skipif(ON_GPU, reason="stock's own kernels would need FlashInfer or DeepGEMM")
# Between them, these reach each of stock's kernels. The others differ only in how they load.
MAIN_FORMS = dict.fromkeys(["online", "compressed-channel", "modelopt-tensor"], ())
MAIN_FORMS["fp8-block"] = (pytest.mark.smoke, pytest.mark.every_release)
LESSER = [pytest.mark.slow, pytest.mark.cpu]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")  # It would requantise the blocks.


def stock_can_reload(form):
    """vLLM's own loader raises an error at the scales of these experts."""
    is_old = releases.series() < (0, 36)
    return form != "compressed-tensor" and not (form == "modelopt-tensor" and is_old)


def graph_of(engine):
    return engine.llm.collective_rpc(lambda worker: worker._decoder.graph)[0]


def model_of(engine):
    return engine.llm.collective_rpc(lambda worker: worker.model_runner.get_model())[0]


def assert_read_in_place(engine):
    """Each tensor that the kernel binds lies in one of the model's, and no FP8 one is left out."""

    def storages(tensors):
        return {x.untyped_storage().data_ptr() for x in tensors}

    model, weights = model_of(engine), graph_of(engine).weights
    (names,) = engine.llm.collective_rpc(lambda x: x._decoder.executors[0].program.externals)
    bound = storages(weights[name] for name in names if name in weights)
    in_fp8 = storages(x for x in model.parameters() if x.dtype == torch.float8_e4m3fn)
    assert in_fp8 and in_fp8 <= bound <= storages([*model.parameters(), *model.buffers()])


@pytest.mark.parametrize("form", [pytest.param(x, marks=MAIN_FORMS.get(x, LESSER)) for x in FORMS])
def test_each_form_matches_bursts_and_reloads(form, tmp_path):
    """`--quantization fp8` takes the router too. The others take the head if they can."""
    keep = "lm_head" if form == "online" else r"0\.self_attn\.o_proj|\.gate$"
    path, options, truth = write(dense_and_experts(), tmp_path / "first", form, keep=keep)
    with bursting(path, False, **options) as engine:
        assert_matches(engine, truth)
        with expecting_bursts(engine):
            burst = generate(engine, prompts(9), max_tokens=9, temperature=0)
        assert seen(burst) == seen(single_stepped(engine, prompts(9), max_tokens=9, temperature=0))

        if stock_can_reload(form):
            path, _, truth = write(dense_and_experts(), tmp_path / "second", form, 1, keep=keep)
            reload(engine, path)
            assert_matches(engine, truth)
        assert_read_in_place(engine)


@pytest.mark.parametrize("bits", [0x7F, pytest.param(0xFF, marks=LESSER)])
def test_a_reload_that_brings_a_nan_leaves_the_steps_to_stock(bits, tmp_path):
    path, options, _ = write(make_model(), tmp_path, "compressed-channel")
    with running(path, **options, **FEW) as engine:
        reload(engine, path)
        assert not engine.status()["declined"]
        tensors = load_file(file := f"{path}/model.safetensors")
        tensors["model.layers.1.mlp.down_proj.weight"].view(torch.uint8)[3, 5] = bits
        save_file(tensors, file)
        reload(engine, path)
        assert "layers.1.mlp.down_proj.weight has a NaN" in engine.status()["declined"]


@on_cpu
@pytest.mark.cpu
@pytest.mark.parametrize("form", ["fp8-block", pytest.param("compressed-channel", marks=LESSER)])
def test_weights_that_marlin_repacks_are_copied_and_reloaded(form, tmp_path):
    """The dense model has biases."""
    make = dense_and_experts if form != "compressed-channel" else partial(make_model, "qwen2")
    first, second = (write(make(), tmp_path / str(x), form, x) for x in (0, 1))
    marlin = {"linear_backend": "marlin", "moe_backend": "marlin"}
    with running(first[0], max_model_len=64, **marlin, **FEW) as engine:
        repacked = [x for x in model_of(engine).parameters() if x.dtype == torch.int32]
        copied = engine.status()["program"]["copied_bytes"]["fp8"]
        assert 1 < copied / sum(x.nbytes for x in repacked) < 1.02
        assert_matches(engine, first[2])
        reload(engine, second[0])
        assert_matches(engine, second[2])


@on_cpu
@pytest.mark.cpu
@pytest.mark.slow
def test_a_copy_keeps_the_scale_of_each_joined_layer_where_stock_does(tmp_path):
    path, _, _ = write(make_model(), tmp_path, "fp8-static")
    with running(path, max_model_len=64, linear_backend="marlin", **FEW) as engine:
        program = engine.status()["program"]
    assert program["copied_bytes"]["fp8"] and program["fp8_check"]["probes"] < 1e-3


@on_cpu
@pytest.mark.cpu
@pytest.mark.slow
def test_a_copy_is_rounded_to_one_scale_where_stock_does(tmp_path):
    """Marlin ignores the activations' scales, even those that would clamp nearly every value."""
    path, _, truth = write(dense_and_experts(), tmp_path, "modelopt-tensor")
    tensors = load_file(file := f"{path}/model.safetensors")
    for name in tensors:
        if name.endswith("down_proj.input_scale"):
            tensors[name] = tensors[name] / 1000
    save_file(tensors, file)
    marlin = {"linear_backend": "marlin", "moe_backend": "marlin"}
    with running(path, max_model_len=64, **marlin, **FEW) as engine:
        assert engine.status()["program"]["fp8_check"]["probes"] < 1e-3
        assert_matches(engine, truth)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("form", ["online", "fp8-static", "fp8-block", "compressed-channel"])
def test_stock_on_a_cpu_rounds_its_activations_and_the_megakernel_does_not(form, tmp_path):
    path, options, truth = write(dense_and_experts(), tmp_path, form)
    with running(path, dtype="bfloat16", **options) as engine:
        engine.path = truth
        assert_beats_stock(engine)


def test_padded_weights_with_biases_match_and_reload(tmp_path):
    """CUTLASS pads the MLP's down projection to 528 inputs. The output projection is square."""
    first, second = (
        write(
            make_model("qwen2", intermediate_size=520), tmp_path / str(x), "compressed-channel", x
        )
        for x in (0, 1)
    )
    with running(first[0], max_model_len=64, **FEW) as engine:
        assert model_of(engine).model.layers[0].mlp.down_proj.weight.shape == (528, 256)
        assert_matches(engine, first[2])
        reload(engine, second[0])
        assert_matches(engine, second[2])
        assert_read_in_place(engine)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("form", ["fp8-block", "modelopt-block"])
def test_outputs_that_end_inside_a_block_match(form, tmp_path):
    """As in SmolLM2, only the projections onto the hidden states can be in blocks."""
    path, _, truth = write(make_model("llama", hidden_size=192), tmp_path, form)
    with running(path) as engine:
        assert_matches(engine, truth)
        assert_read_in_place(engine)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(("name", "form"), [("qwen2_moe", "online"), ("mixtral", "fp8-static")])
def test_other_mixtures_match(name, form, tmp_path):
    path, options, truth = write(make_other(name), tmp_path, form)
    with running(path, **options) as engine:
        assert_matches(engine, truth)
        assert_read_in_place(engine)


@pytest.mark.cpu
@pytest.mark.slow
def test_requests_without_an_adapter_decode_where_lora_is_enabled(tmp_path):
    path, _, truth = write(make_model(), tmp_path, "compressed-channel")
    with running(path, enable_lora=True, max_lora_rank=8) as engine:
        assert_matches(engine, truth)


@pytest.mark.alone
@pytest.mark.gpu
def test_an_engine_that_slept_reads_the_weights_and_scales_that_came_back(tmp_path):
    first, second = (write(dense_and_experts(), tmp_path / str(x), "fp8-block", x) for x in (0, 1))
    with running(first[0], enable_sleep_mode=True) as engine:
        assert_wakes_whole(engine, assert_matches, first[2], second[0], second[2])


def load_experts_for(backend, monkeypatch):
    """vLLM's own code lays the weights out for that back end. Its kernel is never built."""
    from vllm_mpk.engines.vllm.worker.cpu import fp8  # noqa: I001 (it must patch vLLM first)
    from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle

    choice = oracle.Fp8MoeBackend[backend]
    kernel = oracle.backend_to_kernel_cls(choice)[0]
    build = oracle.make_fp8_moe_kernel
    triton = {"fp8_backend": oracle.Fp8MoeBackend.TRITON, "experts_cls": fp8.TritonExperts}
    monkeypatch.setattr(fp8.fp8, "select_fp8_moe_backend", lambda **_: (choice, kernel))
    monkeypatch.setattr(fp8.fp8, "make_fp8_moe_kernel", lambda **x: build(**x | triton))


@on_cpu
@pytest.mark.parametrize(
    ("form", "inner"), [("fp8-block", 256), pytest.param("fp8-static", 72, marks=LESSER)]
)
def test_flashinfers_swapped_and_padded_experts_match(form, inner, tmp_path, monkeypatch):
    load_experts_for("FLASHINFER_CUTLASS", monkeypatch)
    path, _, truth = write(dense_and_experts(moe_intermediate_size=inner), tmp_path, form)
    with running(path) as engine:
        down = model_of(engine).model.layers[0].mlp.experts.routed_experts.w2_weight
        assert down.shape[-1] == inner + -inner % 16
        assert_matches(engine, truth)


@on_cpu
@pytest.mark.slow
def test_deepgemms_requantised_blocks_match_whatever_their_scales_strides(tmp_path, monkeypatch):
    """The checkpoint's scales are powers of two already, so requantising changes no weight."""
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    def by_columns(sf, **_):
        return sf.mT.contiguous().mT

    def powers_of_two(*args, scales=checkpoints._scales):
        return scales(*args).log2().ceil().exp2()

    load_experts_for("DEEPGEMM", monkeypatch)
    monkeypatch.setattr(checkpoints, "_scales", powers_of_two)
    monkeypatch.setattr(fp8_utils, "transform_sf_into_required_layout", by_columns)
    monkeypatch.setattr(fp8_utils, "is_deep_gemm_e8m0_used", lambda: True)
    path, _, truth = write(dense_and_experts(), tmp_path, "fp8-block")
    with torch.compiler.set_stance("force_eager"), running(path) as engine:
        experts = model_of(engine).model.layers[0].mlp.experts.routed_experts
        assert experts.w13_weight_scale_inv.stride() == (8, 1, 4)
        assert_matches(engine, truth)


@pytest.fixture(scope="class")
def engine(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
        folder = tmp_path_factory.mktemp("fp8")
        with running(write(dense_and_experts(), folder, "compressed-channel")[0]) as engine:
            yield engine


@on_cpu
class TestUnreadableTensors:
    @staticmethod
    def assert_declined(engine, cause):
        from vllm_mpk.engines.vllm.worker.trace import trace_model

        with pytest.raises(UnsupportedError, match=cause):
            trace_model(model_of(engine), engine.llm.llm_engine.vllm_config)

    @pytest.mark.parametrize(
        ("name", "change", "cause"),
        [
            ("weight", lambda x: x.t().view(torch.int32), "repacked.*--linear-backend cutlass"),
            ("weight", lambda x: x.view(torch.float8_e5m2), "float8_e5m2"),
            ("weight", lambda x: x.view(torch.float8_e4m3fnuz), "float8_e4m3fnuz"),
            ("weight", lambda x: x.view(torch.int8), "torch.int8"),
            ("weight", torch.Tensor.contiguous, "not contiguous rows"),
            ("weight", lambda x: x[:128], r"shape \[128, 256\], for 256 inputs"),
            ("weight_scale", lambda x: x.view(torch.int32), "scales of torch.int32"),
            ("weight_scale", lambda x: x.repeat(1, 8), r"scales of shape \[256, 8\]"),
            ("weight_scale", lambda x: x.view(2, 128), r"scales of shape \[2, 128\]"),
            ("weight_scale", lambda x: None, "not to scaled FP8 values"),
            ("weight_zero_point", lambda x: torch.ones(1), "weight_zero_point beside"),
        ],
    )
    def test_a_square_projection_is_declined_by_name(
        self, engine, name, change, cause, monkeypatch
    ):
        parameters = model_of(engine).model.layers[1].self_attn.o_proj._parameters
        monkeypatch.setitem(parameters, name, change(parameters.get(name, torch.ones(0)).data))
        self.assert_declined(engine, rf"layers\.1\.self_attn\.o_proj .*{cause}")

    @pytest.mark.parametrize("backend", ["MARLIN", "HUMMING", "FLASHINFER_TRTLLM"])
    def test_experts_of_another_back_end_are_declined_by_name(self, engine, backend, monkeypatch):
        method = model_of(engine).model.layers[0].mlp.experts.routed_experts.quant_method
        monkeypatch.setattr(method, "fp8_backend", type(method.fp8_backend)[backend])
        self.assert_declined(engine, f"{backend} .*--moe-backend triton")
