"""The plugin's settings, and how they travel in vLLM's configuration. vLLM is not imported."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from vllm_mpk.serving.settings import ServingSettings

WORKER = "vllm_mpk.engines.vllm.worker.worker.MpkWorker"
SCHEDULER = "vllm_mpk.engines.vllm.engine_core.scheduler.MpkScheduler"
PACK_FLAG = "--mpk-pack-weights"
ITL_FLAG = "--mpk-itl-target"
_KEY = "mpk"


@dataclass(frozen=True)
class Settings(ServingSettings):
    base_scheduler: str | None = None
    pack_weights: bool = False
    penalties: bool = True
    prefill: bool = True
    lora: bool = True
    itl_target: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        ms = self.itl_target
        if ms is not None and (type(ms) not in (int, float) or not 0 < ms < math.inf):
            raise ValueError(
                f"itl_target ({ITL_FLAG}) must be a positive number of milliseconds, not {ms!r}"
            )

    @staticmethod
    def of(config: Any) -> "Settings":
        """Reads the settings from vLLM's engine arguments or configuration."""
        return Settings(**(config.additional_config or {}).get(_KEY, {}))

    def added_to(self, additional_config: dict[str, Any] | None) -> dict[str, Any]:
        """Returns a copy of the dictionary that has these settings too."""
        if _KEY in (config := dict(additional_config or {})):
            raise ValueError(
                f"additional_config[{_KEY!r}] is reserved: use the --mpk-* flags or engine_args()"
            )
        # vLLM hashes additional_config into its compile cache. Leaving defaults out keeps it warm.
        return config if self == Settings() else {**config, _KEY: asdict(self)}

    def engine_args(
        self, scheduler_cls: str | type | None, additional_config: dict[str, Any] | None
    ) -> dict[str, Any]:
        """These settings take the place of any in `additional_config`."""
        if isinstance(scheduler_cls, type):
            if "." in (name := scheduler_cls.__qualname__):
                raise ValueError(f"{name} must be at the top level of a module")
            scheduler_cls = f"{scheduler_cls.__module__}.{name}"
        ours = self if scheduler_cls == SCHEDULER else replace(self, base_scheduler=scheduler_cls)
        theirs = {key: value for key, value in (additional_config or {}).items() if key != _KEY}
        config = ours.added_to(theirs)
        return {"worker_cls": WORKER, "scheduler_cls": SCHEDULER, "additional_config": config}


def engine_args(
    *,
    fallback: bool = False,
    force: bool = False,
    max_burst: int | None = None,
    pack_weights: bool = False,
    penalties: bool = True,
    prefill: bool = Settings.prefill,
    lora: bool = Settings.lora,
    wide: bool = Settings.wide,
    start_disabled: bool = False,
    itl_target: float | None = None,
    scheduler_cls: str | type | None = None,
    additional_config: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Keyword arguments that make `vllm.LLM` or `vllm.EngineArgs` decode with the megakernel.

    Args:
        fallback: Serve on stock vLLM, and say why, where start-up would otherwise be refused.
        force: Take the megakernel for every step that it can run, even where stock is faster.
        max_burst: The most tokens that one launch decodes for a request; 1 turns bursts off.
        pack_weights: Decode from a lossless 12-bit copy of the bfloat16 weights, which takes three
            quarters as much memory again.
        penalties: Sample penalties, logit_bias and min_tokens in the kernel, and give logprobs in
            bursts. Without this, vLLM samples those, and half as many kernels are compiled.
        prefill: Run the steps with prompt tokens in the kernel too, if their tokens fit.
        lora: With `enable_lora`, decode the steps that have adapters too, with kernels and a
            workspace of their own.
        wide: Take steps of up to 128 tokens, and not only of 32, with further kernels.
        start_disabled: Compile and check the megakernel, but start with its switch off.
        itl_target: While requests decode, feed prompts in chunks that keep a step within so many
            milliseconds.
        scheduler_cls: Your own scheduler class or its qualified name. The plugin extends it.
        additional_config: Your own `additional_config`. The plugin adds its settings to a copy.
    """
    settings = Settings(
        fallback=fallback,
        max_burst=max_burst,
        force=force,
        pack_weights=pack_weights,
        penalties=penalties,
        prefill=prefill,
        lora=lora,
        wide=wide,
        start_disabled=start_disabled,
        itl_target=itl_target,
    )
    return settings.engine_args(scheduler_cls, settings.added_to(additional_config))
