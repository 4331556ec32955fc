"""An operator's own additions to vLLM, which the plugin must work beside."""

import os
import time

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)
from vllm.v1.core.sched.scheduler import Scheduler


class CountingScheduler(Scheduler):
    steps = 0

    def schedule(self, *args, **kwargs):
        CountingScheduler.steps += 1
        return super().schedule(*args, **kwargs)


class IdleConnector(KVConnectorBase_V1):
    """Transfers nothing, and is layerwise if its configuration says so."""

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config):
        return extra_config["layerwise"]

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def _ignore(self, *args, **kwargs):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _ignore
    update_state_after_alloc = _ignore


class Saboteur:
    """This worker extension makes a step hang."""

    def drop_signal(self):
        executor = self._decoder.executors[0]
        if self._decoder.backend == "cuda":
            executor.memory["counters"].view(torch.int32)[0] -= 1
        else:
            sections = executor.program.sections
            signals = sections.signals.copy()
            signals[(signals == 0).argmax()] = executor.program.count("events")
            vars(executor.program)["sections"] = sections._replace(signals=signals)

    def stall_rank_1(self):
        """Shortens the wait for a late rank, and returns what it was."""
        peers = self._decoder.executors[0]._peers
        seconds, peers.timeout_seconds = peers.timeout_seconds, 2
        if self._decoder.graph.rank.index == 1:
            self._decoder.step = self._decoder.burst = lambda *args: time.sleep(90)
        return {"seconds": seconds}


async def stamp(request, call_next):
    """This middleware tells which API server process answered."""
    response = await call_next(request)
    response.headers["x-process"] = str(os.getpid())
    return response


class Endpoint:
    name, required_tasks = "mine", None

    def attach_router(self, app):
        app.get("/v1/mine")(lambda: "mine")

    async def init_state(self, engine_client, state, args):
        pass
