"""`--mpk-pack-weights` in real engines."""

import pytest
from bursts import seen
from drafters import save_pair
from engines import logits_of, prompts, reload, running, save
from four_bit_engines import formats_of, worker_of
from fp8_engines import dense_and_experts
from models import make_model
from speculation import GREEDY, in_rounds, speculating

import vllm_mpk
from vllm_mpk import UnsupportedError

PACKED = {"pack_weights": True}
SHORT = {"dtype": "bfloat16", "max_model_len": 64, "max_num_seqs": 4}


@pytest.fixture(autouse=True)
def v2_runner(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Gives two checkpoints, each with the logits that the megakernel makes without packing."""
    folder, model = tmp_path_factory.mktemp("packing"), dense_and_experts()
    paths = [save(model, folder / "first")]
    for weight in model.parameters():
        weight.copy_(weight.roll(1, -1))
    paths.append(save(model, folder / "second"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
        with running(paths[0], **SHORT) as engine:
            first = decoded(engine)
            reload(engine, paths[1])
            return list(zip(paths, (first, decoded(engine)), strict=True))


def decoded(engine):
    engine.llm.reset_prefix_cache()
    with engine.counting() as counts:
        (request,) = engine.generate(prompts(9), 3)
    assert counts == {"tokens": 2}
    return logits_of(request).tolist()


def packed_tensors(engine):
    weights = worker_of(engine)._decoder.graph.weights
    return [x for name, x in weights.items() if name.endswith(":packed")]


@pytest.mark.smoke
@pytest.mark.every_release
def test_packing_changes_no_bit_and_follows_each_way_to_load_weights(checkpoints, caplog_vllm):
    (first, first_logits), (second, second_logits) = checkpoints
    assert first_logits != second_logits
    with running(first, PACKED, **SHORT) as engine:
        worker, size = worker_of(engine), sum(x.nbytes for x in packed_tensors(engine))
        assert "Packed" in formats_of(worker._decoder.graph)
        assert engine.status()["program"]["copied_bytes"] == {"packed": size}
        assert f"Packed the weights into a copy of {size / 1e6:.1f} MB" in caplog_vllm.text
        assert decoded(engine) == first_logits
        reload(engine, second)
        assert decoded(engine) == second_logits

        # A trainer's worker extension does this.
        model = worker.model_runner.get_model()
        model.load_weights([("lm_head.weight", 2 * model.lm_head.weight.data[:1000])])
        assert decoded(engine) == [[2 * x for x in step] for step in second_logits]
        model.lm_head.weight.data.div_(2)
        model.load_weights([])  # The docs give this for any other write.
        assert decoded(engine) == second_logits
        for tensor in packed_tensors(engine):  # Sleep discards them.
            tensor.zero_()
        engine.llm.collective_rpc("wake_up")
        assert decoded(engine) == second_logits


@pytest.mark.cpu
def test_too_little_memory_to_pack_stops_start_up(checkpoints, monkeypatch):
    monkeypatch.setattr("vllm_mpk.engines.vllm.worker.weight_copies.free_bytes", lambda _: 1 << 28)
    message = r"--mpk-pack-weights needs \d\.\d MB for a packed copy .* room for 0\.0 MB"
    with (
        pytest.raises(UnsupportedError, match=message),
        running(checkpoints[0][0], PACKED, **SHORT),
    ):
        pass


def test_packing_is_off_unless_it_is_asked_for():
    assert vllm_mpk.engine_args()["additional_config"] == {}
    with pytest.raises(TypeError, match="pack_weights must be True or False"):
        vllm_mpk.engine_args(pack_weights="yes")


@pytest.mark.slow
@pytest.mark.cpu
def test_rounds_share_the_targets_packed_copies(tmp_path):
    pair, made = save_pair("eagle3", tmp_path, hidden_size=256, num_attention_heads=4), []
    for mpk in ({}, PACKED):
        with speculating(pair.target, pair.config(3), dtype="bfloat16", **mpk) as engine:
            made.append(seen(in_rounds(engine, prompts(13), max_tokens=12, **GREEDY)))
            graph = worker_of(engine)._supervisor.rounds.graph
            in_step = {x.data_ptr() for x in packed_tensors(engine)}
    in_round = {x.data_ptr() for name, x in graph.weights.items() if name.endswith(":packed")}
    assert made[0] == made[1] and in_step and in_step < in_round


@pytest.mark.alone
@pytest.mark.gpu
def test_sleep_releases_the_packed_copies(checkpoints):
    from vllm.device_allocator import get_mem_allocator_instance

    (first, first_logits), (second, second_logits) = checkpoints
    with running(first, PACKED, enable_sleep_mode=True, **SHORT) as engine:
        blocks = get_mem_allocator_instance().pointer_to_data.values()
        ours = [x for x in blocks if x.tag.startswith("mpk")]
        size = engine.status()["program"]["copied_bytes"]["packed"]
        assert sum(x.handle[1] for x in ours) >= size
        engine.llm.sleep(1)
        assert all(x.is_asleep and x.cpu_backup_tensor is None for x in ours)
        engine.llm.wake_up()
        assert decoded(engine) == first_logits
        engine.llm.sleep(2)
        engine.llm.wake_up(["weights"])
        reload(engine, second)
        engine.llm.wake_up(["kv_cache"])
        assert decoded(engine) == second_logits


@pytest.mark.alone
@pytest.mark.gpu
def test_the_kv_cache_gives_way_to_the_packed_copies(tmp_path):
    path, blocks = save(make_model(hidden_size=2048, intermediate_size=16384), tmp_path), []
    options = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.05, **SHORT}
    for mpk in ({}, {}, PACKED):  # A process's first engine also pays for CUDA's libraries.
        with running(path, mpk, **options) as engine:
            blocks.append(worker_of(engine).available_kv_cache_memory_bytes)
            copied = engine.status()["program"].get("copied_bytes")
    assert blocks[1] - blocks[2] > 0.8 * copied["packed"]
