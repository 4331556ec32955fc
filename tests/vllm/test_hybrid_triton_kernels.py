"""The start-up check against the kernels that stock decodes with on a GPU.

Other tests on a CPU compare with our stand-ins for those, which could share a misreading of vLLM's
state with the megakernel. Here Triton's interpreter runs vLLM's own.
"""

import pytest
from engines import running, save
from hybrids import OPTIONS, convolution_on_cuda, make_counting, needs_hybrids, with_mtp

from vllm_mpk.runtime.reference import ReferenceExecutor

pytestmark = [needs_hybrids, pytest.mark.slow, pytest.mark.cpu]


@pytest.fixture
def decoded_rows(monkeypatch):
    """Has those kernels run each step without a prefill. Yields the rows of each call."""
    from vllm_mpk.engines.vllm.worker.cpu import recurrent  # isort: skip (it patches torch first)
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as layers
    from vllm.third_party.flash_linear_attention.ops import fused_recurrent
    from vllm.triton_utils import tl

    stand_in, rows = layers.QwenGatedDeltaNetAttention._forward_core, []

    def core(layer, *args, **kwargs):
        batch = (get_forward_context().attn_metadata or {}).get(layer.prefix)
        if not batch or batch.num_prefills:
            return stand_in(layer, *args, **kwargs)
        rows.append(batch.num_actual_tokens)
        return recurrent.core_on_cuda(layer, *args, **kwargs)

    monkeypatch.setattr(layers.QwenGatedDeltaNetAttention, "_forward_core", core)
    monkeypatch.setattr(layers, "causal_conv1d_update", convolution_on_cuda())
    # The interpreter replaces `tl.exp`, but not this other name for it.
    monkeypatch.setattr(fused_recurrent, "exp", lambda x: tl.exp(x))
    return rows


@pytest.mark.parametrize("drafts", [0, 3])
def test_the_state_is_read_and_left_as_vllms_own_kernels_do(
    drafts, decoded_rows, tmp_path, monkeypatch
):
    """With drafts, the requests have 3, 4 and 1 rows, and resume from different slots."""
    monkeypatch.setattr(ReferenceExecutor, "row_limits", (4, 8))
    pair, options = with_mtp(save(make_counting(), tmp_path)), OPTIONS | {"max_num_seqs": 3}
    speculation = pair.config(drafts) if drafts else None
    with running(pair.target, speculative_config=speculation, **options) as engine:
        program = engine.status()["program"]
    checks = [program, program["speculation"]["round"]] if drafts else [program]
    assert max(decoded_rows) == (8 if drafts else 3)
    for errors in (x["self_check"] for x in checks):
        assert max(errors[name] for name in ("logits", "conv", "state")) < 1e-3
