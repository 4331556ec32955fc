"""FP8 weights in real engines."""

import pytest
import torch
from bursts import bursting, expecting_bursts, generate, seen, single_stepped
from engines import ON_GPU, prompts, running
from fp8_engines import assert_beats_stock, assert_matches, dense_and_experts, write
from harness.checkpoints import FORMS
from models import make_model, make_other

on_cpu = pytest.mark.skipif(ON_GPU, reason="stock's own kernels would need FlashInfer or DeepGEMM")
# Between them, these reach each of stock's kernels. The others differ only in how they load.
MAIN_FORMS = ["online", "fp8-block", "compressed-channel", "modelopt-tensor"]
LESSER = [pytest.mark.slow, pytest.mark.cpu]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")  # It would requantise the blocks.


def reload(engine, path):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": path})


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


@pytest.mark.parametrize(
    "form", [pytest.param(x, marks=pytest.mark.smoke if x in MAIN_FORMS else LESSER) for x in FORMS]
)
def test_each_form_matches_bursts_and_reloads(form, tmp_path):
    """`--quantization fp8` takes the router too. The others take the head if they can."""
    keep = "lm_head" if form == "online" else r"0\.self_attn\.o_proj|\.gate$"
    path, options, truth = write(dense_and_experts(), tmp_path / "first", form, keep=keep)
    with bursting(path, False, **options) as engine:
        assert_matches(engine, truth)
        with expecting_bursts(engine):
            burst = generate(engine, prompts(9), max_tokens=9, temperature=0)
        assert seen(burst) == seen(single_stepped(engine, prompts(9), max_tokens=9, temperature=0))

        if form != "compressed-tensor":  # vLLM cannot reload those experts' input scales.
            path, _, truth = write(dense_and_experts(), tmp_path / "second", form, 1, keep=keep)
            reload(engine, path)
            assert_matches(engine, truth)
        assert_read_in_place(engine)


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
    with running(first[0]) as engine:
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
        engine.llm.sleep(1)
        engine.llm.wake_up()
        assert_matches(engine, first[2])
        engine.llm.sleep(2)
        engine.llm.wake_up()
        reload(engine, second[0])
        assert_matches(engine, second[2])
