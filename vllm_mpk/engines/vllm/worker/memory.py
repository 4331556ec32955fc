"""The model runner's KV cache and input buffers, as the decoder takes them."""

from typing import Any

from vllm_mpk.engines.vllm.support import backend_causes
from vllm_mpk.engines.vllm.versions import release
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.runtime.decoder import LayerCache
from vllm_mpk.runtime.executor import StepInputs


def step_inputs(runner: Any) -> StepInputs:
    inputs, tables = runner.input_buffers, runner.block_tables
    return StepInputs(
        inputs.input_ids,
        inputs.positions,
        inputs.seq_lens,
        tables.slot_mappings[0],
        tables.input_block_tables[0],
    )


def received(runner: Any) -> dict[str, Any]:
    """Where the runner puts what the previous pipeline stage sent."""
    return {} if runner.is_first_pp_rank else runner.intermediate_tensors.tensors


def layer_caches(runner: Any) -> dict[str, LayerCache]:
    _require_tested(runner)
    tables, caches = runner.block_tables, release().kv_caches(runner)
    if len(sizes := set(tables.block_sizes)) > 1:
        raise UnsupportedError(f"the KV cache has blocks of several sizes: {sorted(sizes)}")
    if any(x.dim() != 4 or x.shape[2] not in sizes for x in caches.values()):
        raise UnsupportedError("the attention back end cuts the KV cache into smaller blocks")
    groups = zip(runner.kv_cache_config.kv_cache_groups, tables.input_block_tables, strict=True)
    return {
        name: LayerCache._make([*caches[name].chunk(2, -1), table])
        for group, table in groups
        for name in group.layer_names
    }


def _require_tested(runner: Any) -> None:
    for name in {group.backend.get_name() for groups in runner.attn_groups for group in groups}:
        if cause := next(backend_causes(name), None):
            raise UnsupportedError(cause)
    layout = release().kv_layout(runner.vllm_config)
    if layout not in release().kv_layouts and runner.device.type != "cpu":  # cpu.py sets its own
        raise UnsupportedError(f"the KV cache layout {layout} is untested")
