"""vLLM's own scheduler, with a planner of bursts mixed in."""

from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_mpk.engines.vllm.engine_core.round_bursts import RoundPlanner
from vllm_mpk.engines.vllm.engine_core.token_bursts import TokenPlanner
from vllm_mpk.engines.vllm.settings import Settings


class MpkScheduler(Scheduler):
    def __new__(cls, *, vllm_config: Any, **kwargs: Any) -> "MpkScheduler":
        # Naming a scheduler class bypasses vLLM's choice of a base, so the choice is made here.
        base = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
        if name := Settings.of(vllm_config).base_scheduler:
            base = resolve_obj_by_qualname(name)
        planner = RoundPlanner if vllm_config.speculative_config else TokenPlanner
        return object.__new__(type(cls.__name__, (cls, planner, base), {}))
