"""Checks and times the steps that have LoRA adapters, with made-up adapters in vLLM's slots."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any

import torch
from vllm.lora.request import LoRARequest

from vllm_mpk import _C
from vllm_mpk.engines.vllm import support
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.engines.vllm.worker import memory
from vllm_mpk.engines.vllm.worker.checked_steps import CheckedSteps
from vllm_mpk.engines.vllm.worker.ranks import from_leader
from vllm_mpk.engines.vllm.worker.runner import Launcher
from vllm_mpk.engines.vllm.worker.synthetic_steps import SyntheticSteps
from vllm_mpk.engines.vllm.worker.timed_steps import TimedSteps
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ops.linear import Project
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.startup_check import Results
from vllm_mpk.serving.start_up.checking import Comparison, check_step
from vllm_mpk.serving.start_up.timing import TimedShapes, time_steps
from vllm_mpk.serving.supervisor import Supervisor

# A made-up adapter changes each product by this share. One that is left out or misread then
# moves the KV well past the check's limit, while the model still rounds much as it did.
STRENGTH = 0.3
SAMPLED_OUTPUTS = 64  # So many rows of a weight show how large it is.
CHECKED_TURNS = 3  # So many checked rows have an adapter, for each that has none.


class _WithAdapters(SyntheticSteps):
    """The requests take turns with these adapters."""

    def __init__(self, worker: Any, launcher: Launcher, adapters: list[LoRARequest | None]) -> None:
        super().__init__(worker, launcher)
        assert launcher.adapted is not None
        self._adapters = adapters
        self._max_requests = min(self._max_requests, launcher.adapted.max_rows)

    def _request(self, index: int, *args: Any, **kwargs: Any) -> Any:
        request = super()._request(index, *args, **kwargs)
        request.lora_request = self._adapters[index % len(self._adapters)]
        return request


class _CheckedSteps(_WithAdapters, CheckedSteps):
    def decode_on_stock(self, decoder: Decoder) -> Results:
        results = super().decode_on_stock(decoder)
        decoder.use_adapters(self._runner.adapter_slots())
        return results


class _TimedSteps(_WithAdapters, TimedSteps):
    """Each request has another adapter while there are slots, which is our slowest case."""

    def key(self) -> dict[str, Any]:
        return {**super().key(), "adapters": len(self._adapters)}


def start_adapted_steps(worker: Any, launcher: Launcher, supervisor: Supervisor) -> None:
    """Binds, checks and times the supervisor's decoder. The launcher gets it if all that passes."""
    runner, decoder = worker.model_runner, supervisor.decoder
    if not decoder:
        return
    with supervisor.declining():
        caches = memory.layer_caches(runner, decoder.graph)
        inputs = memory.step_inputs(runner, decoder.graph)
        tables = launcher.adjustments.tables if launcher.adjustments else None
        states = memory.layer_states(runner, decoder.graph)
        decoder.bind(caches, inputs, memory.received(runner), states, tables)
        if tables and not decoder.tables:
            raise UnsupportedError("a kernel with penalties would spill (use --no-mpk-penalties)")
    if not supervisor.decoder:
        return
    launcher.adapted = decoder
    with supervisor.declining(), _made_up_adapters(runner, decoder.graph) as adapters:
        turns = [*islice(cycle(reversed(adapters)), CHECKED_TURNS), None]
        checked = _CheckedSteps(worker, launcher, turns)
        is_noisy = support.may_round_activations(runner.vllm_config)
        check_step(supervisor, Comparison(caches, inputs, checked, is_noisy, checked.state))
        if supervisor.decoder and not Settings.of(runner.vllm_config).force:
            with supervisor.phases.timing("timing"):
                timed = _TimedSteps(worker, launcher, [*adapters])
                shapes = TimedShapes(timed.shapes(), timed.time_shape)
                time_steps(supervisor, timed.key, shapes, from_leader)
    launcher.adapted = supervisor.decoder


@contextmanager
def _made_up_adapters(runner: Any, graph: Graph) -> Iterator[list[LoRARequest]]:
    """vLLM loads its own empty adapters, whose slots are then filled. No real one is there yet."""
    manager, count = runner.lora_manager, min(graph.adapter_slots, _C.MAX_ADAPTED_ROWS)
    adapters = [LoRARequest(f"_mpk_{x}", x, "made up") for x in range(1, count + 1)]
    try:
        with torch.inference_mode(), manager.dummy_lora_cache():
            for adapter in adapters:
                manager.add_dummy_lora(adapter, rank=1)
            manager.set_active_adapters(set(adapters), None)
            _fill_slots(graph)
        yield adapters
    finally:
        manager.remove_all_adapters()  # vLLM clears a slot before it uses it again.


def _fill_slots(graph: Graph) -> None:
    seeded = torch.Generator(graph.device).manual_seed(0)
    for node in graph.nodes:
        if not (isinstance(node, Project) and (slices := graph.adapters.get(node.weight.name))):
            continue
        outputs, inputs = range(min(node.width, SAMPLED_OUTPUTS)), node.input.size
        sample = node.weight.format.read(graph.parts_of(node.weight), outputs, inputs)
        gain = sample.square().sum(-1).mean().sqrt()
        for _, a, b in slices:
            graph.weights[a.name].normal_(std=inputs**-0.5, generator=seeded)
            factor = graph.weights[b.name].transpose(0, 1)
            factor.normal_(std=STRENGTH * factor.shape[-1] ** -0.5, generator=seeded).mul_(gain)
