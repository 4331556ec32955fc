"""FP8 weights and an FP8 KV cache in real SGLang servers, against the dequantised model."""

from functools import partial

import torch
from engines import prompts, save
from fp8_engines import write
from harness import checkpoints
from models import make_model
from servers import status
from sglang_servers import ADMIN, INTERPRETED, MARKS, MPK, ON_TRITON, matching, serve
from transformers import AutoModelForCausalLM

pytestmark = MARKS
FLAGS = f"{MPK} --dtype bfloat16 --max-running-requests 4 --context-length 64"
FLAGS += " --skip-server-warmup --admin-api-key admin"


def checkpoint(folder, form, seed=0):
    path, _, truth = write(make_model("qwen3"), folder, form, seed)
    model = AutoModelForCausalLM.from_pretrained(truth, dtype=torch.float32)
    return path, model.requires_grad_(False)


def counted_as(server, truth):
    return set(matching(server, truth, prompts(5, 20), is_rounded=True))


def test_blocks_and_the_kv_cache_match_until_an_update_moves_a_weight(tmp_path):
    path, truth = checkpoint(tmp_path, "fp8-block")
    other_path, other = checkpoint(tmp_path / "other", "fp8-block", seed=1)
    flags, plugins = f"{FLAGS} --kv-cache-dtype fp8_e4m3", ["fp8_kernels", "moving_scales"]
    with serve(path, tmp_path, flags, plugins) as server:
        assert status(server)["program"]["fp8_check"].keys() == {"probes", "stock_noise"}
        assert counted_as(server, truth) == {"tokens"}
        update = partial(server.post, "/update_weights_from_disk", headers=ADMIN)
        update(json={"model_path": other_path}).raise_for_status()
        assert counted_as(server, other) == {"tokens"}
        update(json={"model_path": other_path}).raise_for_status()
        assert "has moved model.layers.0.self_attn.qkv_proj.weight" in status(server)["declined"]
        assert counted_as(server, other) == {"unsupported"}


def test_scales_for_each_channel_and_for_the_kv_cache_match(tmp_path):
    """Only SGLang's Triton back end applies the cache's scales on a CPU."""
    source, path = save(make_model("llama"), tmp_path / "source"), str(tmp_path / "fp8")
    checkpoints.write_fp8(source, path, "compressed-channel", [(0.02, 0.3), (0.5, 0.011)])
    truth = checkpoints.load_truth(source, "compressed-channel").requires_grad_(False)
    flags = f"{FLAGS} --kv-cache-dtype fp8_e4m3 --context-length 16 --max-running-requests 2"
    with serve(path, tmp_path, flags + ON_TRITON, ["fp8_kernels"], **INTERPRETED) as server:
        assert matching(server, truth, prompts(3), 3, is_rounded=True).keys() == {"tokens"}
