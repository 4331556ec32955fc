"""What `vllm-mpk check` says of deployments that it must decline, caution against or advise."""

import json

import pytest
from dry_runs import dry_run
from hybrids import HYBRIDS, needs_hybrids
from models import SMALL
from transformers import AutoConfig

pytestmark = [pytest.mark.cpu, needs_hybrids]
NEMOTRON = {
    "hybrid_override_pattern": "ME*",
    "num_hidden_layers": 3,
    "mamba_num_heads": 8,
    "mamba_head_dim": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
}
LAYERWISE = {
    "kv_connector": "IdleConnector",
    "kv_connector_module_path": "extensions",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"layerwise": True},
}


def judged(folder, *flags, family="qwen3", name="Qwen3ForCausalLM", **sizes):
    sizes = json.loads(json.dumps(SMALL | sizes))
    AutoConfig.for_model(family, architectures=[name], **sizes).save_pretrained(folder)
    return dry_run(folder, "--dtype", "bfloat16", "--skip-tokenizer-init", *flags)


@pytest.mark.filterwarnings("ignore:cutlass:DeprecationWarning")
def test_nemotron_is_declined_for_its_operator_and_not_for_the_cpu(tmp_path):
    """`check` builds its layers on vLLM's CPU platform, which the server would not run on."""
    result = judged(tmp_path, family="nemotron_h", name="NemotronHForCausalLM", **NEMOTRON)
    assert result.causes == ["unknown operator: MambaMixer2 (model.layers.0.mixer)"]


def test_a_layerwise_connector_gets_a_caution(tmp_path):
    (caution,) = judged(tmp_path, "--kv-transfer-config", json.dumps(LAYERWISE)).cautions
    assert caution.startswith("every step would run on stock")


@pytest.mark.parametrize(
    ("requests", "cautions"),
    [(8, []), (9, ["with 3 drafts, a step of more than 8 requests runs on stock"])],
)
def test_drafts_that_can_overflow_a_step_get_a_caution(requests, cautions, tmp_path):
    ngram = json.dumps({"method": "ngram", "num_speculative_tokens": 3})
    flags = "--no-mpk-wide", "--max-num-seqs", str(requests), "--speculative-config", ngram
    assert judged(tmp_path, *flags).cautions == cautions


def test_a_model_with_an_mtp_layer_is_advised_to_use_it(tmp_path):
    sizes = HYBRIDS["qwen3_5_text"] | {"mtp_num_hidden_layers": 1}
    result = judged(tmp_path, family="qwen3_5_text", name="Qwen3_5ForCausalLM", **sizes)
    assert result.drafter_to_try == "mtp"
