"""What each vLLM release gets, and the probe for those that were not tested.

Importing this module does not import vLLM.
"""

import functools
from collections.abc import Iterator
from importlib.metadata import version

from packaging.version import Version

from vllm_mpk.engines.signatures import changes_from

OLDEST = (0, 26)
FIRST_MULTIMODAL = (0, 36)  # Multimodal models are tested from this series on.
FIRST_HYBRID = (0, 36)  # So are models with recurrent state.
FIRST_ADJUSTING = (0, 36)  # From here on the kernel reads the tables of vLLM's penalties.
FIRST_LORA = (0, 36)  # From here on it reads the slots of vLLM's adapters.
FIRST_PACING = (0, 36)  # A latency target rests on the methods of this series' scheduler.
FIRST_PREFILLING = (0, 36)  # From here on the kernel takes steps with prompt tokens.
FIRST_WIDE = (0, 36)  # Wide steps are tested from this series on.
TESTED = (OLDEST, (0, 33), (0, 34), (0, 35), (0, 36))
_REMEDY = "use vLLM {}.{}".format(*TESTED[-1])

# The forward pass rests on these: by module, each attribute and the parameters that it starts with.
_HOOKS: dict[str, dict[str, tuple[str, ...]]] = {
    "vllm.v1.worker.gpu_worker": {
        "Worker.load_model": (),
        "Worker.compile_or_warm_up_model": (),
        "Worker.execute_model": ("scheduler_output",),
        "Worker.sample_tokens": ("grammar_output",),
    },
    "vllm.v1.worker.gpu.model_runner": {
        "GPUModelRunner.__init__": ("vllm_config", "device"),
        "GPUModelRunner.execute_model": ("scheduler_output", "intermediate_tensors"),
        "GPUModelRunner.sample": ("hidden_states", "input_batch"),
    },
    "vllm.v1.worker.gpu.model_states.default": {
        "DefaultModelState.__init__": ("vllm_config", "model", "encoder_cache", "device"),
        "DefaultModelState.prepare_attn": ("input_batch",),
    },
    "vllm.v1.worker.gpu.cudagraph_utils": {
        "BatchExecutionDescriptor.__init__": ("cg_mode", "num_tokens", "num_reqs"),
        "ModelCudaGraphManager.dispatch": ("num_reqs", "num_tokens"),
        "ModelCudaGraphManager.run_fullgraph": ("desc",),
    },
    "vllm.v1.core.sched.output": {"SchedulerOutput.make_empty": ()},
    "vllm.sequence": {"IntermediateTensors.__init__": ()},
    "vllm.model_executor.layers.vocab_parallel_embedding": {"VocabParallelEmbedding.forward": ()},
    "vllm.v1.worker.gpu.sample.output": {"SamplerOutput": ()},
    "vllm.v1.outputs": {"AsyncModelRunnerOutput.get_output": (), "ModelRunnerOutput": ()},
    "vllm.config": {"CUDAGraphMode": ()},
}
_STEP_FIELDS = {  # A step's shape is read from these.
    "SchedulerOutput": {
        *("scheduled_new_reqs", "scheduled_cached_reqs", "finished_req_ids"),
        *("num_scheduled_tokens", "total_num_scheduled_tokens", "scheduled_spec_decode_tokens"),
    },
    "NewRequestData": {
        *("req_id", "prompt_token_ids", "prefill_token_ids", "num_computed_tokens"),
        *("lora_request", "sampling_params"),
    },
    "CachedRequestData": {"req_ids", "num_computed_tokens"},
}


@functools.cache
def installed() -> Version:
    return Version(version("vllm"))


def series() -> tuple[int, ...]:
    """Returns the installed release without its patch number, such as (0, 36)."""
    return installed().release[:2]


def is_tested() -> bool:
    """A patch release counts as tested. A nightly build does not: it is the next release's code."""
    return series() in TESTED and not installed().is_prerelease


def takes_hybrid_models() -> bool:
    """The layout of recurrent state changes between releases, and no probe could tell."""
    return is_tested() and series() >= FIRST_HYBRID


def takes_adapters() -> bool:
    return is_tested() and series() >= FIRST_LORA


def shares_our_noise() -> bool:
    """Returns whether vLLM's sampler draws the kernel's Gumbel noise from a seed."""
    return series() > OLDEST


def forward_only_cause() -> str | None:
    """Returns why vLLM keeps its own scheduler and sampler, unless the release was tested."""
    tested = ", ".join(f"{major}.{minor}" for major, minor in TESTED)
    return None if is_tested() else f"vLLM {installed()} is untested (tested: {tested})"


def refusal_causes() -> Iterator[str]:
    """Probes an untested release. The start-up check later runs a step through these hooks."""
    if series() < OLDEST:
        yield f"vLLM {installed()} is older than {OLDEST[0]}.{OLDEST[1]} ({_REMEDY})"
    elif untested := forward_only_cause():
        flaws = *_missing_step_fields(), *changes_from(_HOOKS)
        yield from (f"{untested}, and {flaw}" for flaw in flaws)


def lacking(feature: str) -> str:
    """Returns the cause for a feature that the installed release does not get."""
    return f"{feature} is not supported on vLLM {installed()} ({_REMEDY})"


def has_known_steps() -> bool:
    return not any(_missing_step_fields())


def _missing_step_fields() -> Iterator[str]:
    from vllm.v1.core.sched import output

    for name, expected in _STEP_FIELDS.items():
        present = getattr(getattr(output, name, None), "__dataclass_fields__", {})
        yield from (f"its {name} has no {field}" for field in sorted(expected - present.keys()))
