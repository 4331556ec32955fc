"""What `check` says of models with recurrent state, and the stand-ins that it and the CPU use."""

import json
from types import SimpleNamespace

import pytest
import torch
from dry_runs import dry_run
from hybrids import HYBRIDS, convolution_on_cuda, needs_hybrids
from models import SMALL
from transformers import AutoConfig

from vllm_mpk.engines.vllm import releases

pytestmark = pytest.mark.cpu
MTP = ("--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 3}))
CLASSES = {
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "lfm2": "Lfm2ForCausalLM",
    "falcon_h1": "FalconH1ForCausalLM",
}


def judged(family, folder, *flags, **overrides):
    sizes = json.loads(json.dumps({**SMALL, **HYBRIDS.get(family, {}), **overrides}))
    config = AutoConfig.for_model(family, architectures=[CLASSES[family]], **sizes)
    config.save_pretrained(folder)
    return dry_run(folder, "--dtype", "bfloat16", "--skip-tokenizer-init", *flags)


@pytest.mark.smoke
@pytest.mark.every_release
def test_an_older_release_declines_them_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(releases, "FIRST_HYBRID", (99, 0))
    cause = judged("lfm2", tmp_path).causes[0]
    release = f"vLLM {releases.installed()} (use vLLM 0.36)"
    assert cause == f"a model with recurrent state is not supported on {release}"


@needs_hybrids
def test_a_drafter_is_declined_beside_any_vision_tower_but_qwens(tmp_path):
    text, target = json.loads(json.dumps(SMALL | HYBRIDS["lfm2"])), tmp_path / "target"
    names = ["Lfm2VlForConditionalGeneration"]
    AutoConfig.for_model("lfm2_vl", architectures=names, text_config=text).save_pretrained(target)
    drafter = AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], **SMALL)
    drafter.save_pretrained(tmp_path)
    eagle = json.dumps({"method": "eagle", "model": str(tmp_path), "num_speculative_tokens": 2})
    flags = "--skip-tokenizer-init", "--language-model-only", "--speculative-config", eagle
    assert "other than by n-gram" in dry_run(target, "--dtype", "bfloat16", *flags).causes[0]


@needs_hybrids
def test_the_floor_has_the_state_and_only_the_attention_layers_kv(tmp_path):
    result = judged("qwen3_5_text", tmp_path)
    delta_net, attention, mlp = 320 + 192 + 12 + 192, 2 * 384 + 256 + 384, 3 * 336
    weights = 2 * 264 * (3 * delta_net + attention + 4 * mlp + 1024)
    state = 3 * (4 * 6 * 32 * 32 + 2 * 3 * 320)
    assert result.weight_bytes == pytest.approx(weights + 2 * state, rel=0.005)
    assert result.position_bytes == 2 * 2 * 2 * 64


@needs_hybrids
@pytest.mark.parametrize(
    ("family", "flags", "overrides", "cause"),
    [
        ("qwen3_5_text", "--use-replayssm", {}, "--use-replayssm is not supported"),
        ("qwen3_5_text", "-pp 2", {}, "pipeline parallelism with recurrent state"),
        ("qwen3_5_moe_text", "-tp 2 --enable-expert-parallel", {}, "expert parallelism"),
        ("qwen3_5_text", "", {"linear_allow_neg_eigval": True}, "linear_allow_neg_eigval"),
        ("falcon_h1", "", {}, "MambaMixer2"),
    ],
)
def test_other_hybrid_set_ups_are_declined_by_name(family, flags, overrides, cause, tmp_path):
    assert cause in " ".join(judged(family, tmp_path, *flags.split(), **overrides).causes)


@needs_hybrids
@pytest.mark.slow
def test_an_all_reduce_that_a_gpu_defers_to_the_next_norm_gives_the_same_kernel(
    tmp_path, monkeypatch
):
    """With FlashInfer, Qwen3.5's class for CUDA is built in another way."""
    variants, sizes = [], {"mtp_num_hidden_layers": 1, "hidden_size": 256}
    for kernel in (None, object()):
        name = "vllm.models.qwen3_5.nvidia.model.flashinfer_trtllm_fused_allreduce_norm"
        monkeypatch.setattr(name, kernel)
        result = judged("qwen3_5_moe_text", tmp_path, "-tp", "2", *MTP, **sizes)
        assert result.causes == [] and result.speculation["verification_only"] is None
        variants.append([x.variants for x in result.programs])
    assert variants[0] == variants[1]


@needs_hybrids
@pytest.mark.slow
def test_the_stand_ins_leave_the_states_that_vllms_gpu_kernels_leave(monkeypatch):
    """Triton's interpreter runs those. The requests resume from other slots, with other drafts."""
    from vllm_mpk.engines.vllm.worker.cpu import recurrent  # noqa: I001 (it must patch vLLM first)
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as stock

    torch.manual_seed(0)
    x, b, a = torch.randn(7, 256), torch.randn(7, 4), torch.randn(7, 4)
    weight, decay, bias = torch.randn(256, 1, 4), torch.randn(4), torch.randn(4)
    conv, states = torch.randn(9, 6, 256), torch.randn(9, 4, 32, 32)
    starts, accepted = torch.tensor([0, 4, 7]).int(), torch.tensor([3, 1]).int()
    blocks = torch.tensor([[3, 8, 1, 5], [2, 7, 4, 6]]).int()

    sizes = {"head_k_dim": 32, "key_dim": 64, "tp_size": 1, "A_log": decay, "dt_bias": bias}
    layer = SimpleNamespace(prefix="", conv1d=SimpleNamespace(weight=weight), **sizes)
    layer.kv_cache, ours = (conv.clone(), states.clone()), torch.empty(7, 4, 32)
    batch = SimpleNamespace(num_spec_decodes=2, non_spec_query_start_loc=None)
    batch.spec_query_start_loc, batch.spec_token_indx = starts, torch.arange(7)
    batch.spec_state_indices_tensor, batch.num_accepted_tokens = blocks, accepted
    context = SimpleNamespace(attn_metadata={"": batch})
    monkeypatch.setattr(recurrent, "get_forward_context", lambda: context)
    recurrent._gated_delta_rule(layer, x, b, a, ours)

    convolve = convolution_on_cuda()
    mixed = convolve(x, conv.mT, weight[:, 0], None, "silu", blocks[:, 0], accepted, starts, 4)
    q, k, v = (part.view(1, 7, -1, 32) for part in mixed.split([64, 64, 128], -1))
    slots = {"ssm_state_indices": blocks, "num_accepted_tokens": accepted, "cu_seqlens": starts}
    theirs, _ = stock.fused_sigmoid_gating_delta_rule_update(
        decay, a, b, bias, q, k, v, initial_state=states, use_qk_l2norm_in_kernel=True, **slots
    )
    torch.testing.assert_close((ours, *layer.kv_cache), (theirs[0], conv, states))
