"""vLLM's own scheduler, with a planner of bursts mixed in, and a pacer of prompts if asked for."""

from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_mpk.engines.vllm.engine_core.pacer import Pacer
from vllm_mpk.engines.vllm.engine_core.round_bursts import RoundPlanner
from vllm_mpk.engines.vllm.engine_core.token_bursts import TokenPlanner
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.engines.vllm.support import pacing_causes


class MpkScheduler(Scheduler):
    def __new__(cls, *, vllm_config: Any, **kwargs: Any) -> "MpkScheduler":
        # Naming a scheduler class bypasses vLLM's choice of a base, so the choice is made here.
        base = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
        settings = Settings.of(vllm_config)
        if name := settings.base_scheduler:
            base = resolve_obj_by_qualname(name)
        planner = RoundPlanner if vllm_config.speculative_config else TokenPlanner
        pacer = [Pacer] if settings.itl_target and not any(pacing_causes(vllm_config)) else []
        return object.__new__(type(cls.__name__, (cls, *pacer, planner, base), {}))
