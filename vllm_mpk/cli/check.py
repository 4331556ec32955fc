"""`vllm-mpk check` and `vllm-mpk build`: what can be done for a server before it has a GPU."""

import importlib.util
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from vllm_mpk.cli.common import describe_lora, describe_speculation, print_rows
from vllm_mpk.engines.vllm.environment import use_cpu, use_quiet_loopback
from vllm_mpk.errors import UnsupportedError, describe_bytes
from vllm_mpk.runtime.cache import cache_folder
from vllm_mpk.targets.gpus import KNOWN, Gpu, find_gpu

if TYPE_CHECKING:
    from vllm_mpk.compiler.program import Program
    from vllm_mpk.engines.findings import DryRun
    from vllm_mpk.runtime.kernel_build import Builder, Cubins

DECLINED, FAILED = 1, 2  # These are exit statuses.
USUAL_GPU = "h100"
SGLANG_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
}


def check(arguments: Sequence[str], gpu_name: str | None, as_json: bool) -> int:
    gpu = KNOWN[gpu_name] if gpu_name else find_gpu()
    try:
        result = _dry_run(arguments, gpu or KNOWN[USUAL_GPU], _build_wide)
        with _stdout_to_stderr():
            architecture = _architecture(result, arguments)
        report = _report(result, gpu is None, architecture)
    except Exception as error:  # An engine raises many kinds for a model or flag that it rejects.
        if as_json:
            print(json.dumps({"supported": None, "error": str(error)}, indent=2))
        return _fail(FAILED, f"could not check this: {error}")
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_rows(_rows(report))
    return 0 if report["supported"] else DECLINED


def build(arguments: Sequence[str], gpu_name: str | None) -> int:
    from vllm_mpk.runtime.build import build_all

    was_cached: dict[bytes, bool] = {}  # The ranks of one model may share their kernels.

    def build_and_count(programs: Sequence["Program"]) -> "Cubins":
        built = build_all(programs, must_store=True)
        for cubin in (cubin for own in built for cubin in own.values()):
            was_cached.setdefault(cubin.code, cubin.was_cached)
        return built

    if not (gpu := KNOWN[gpu_name] if gpu_name else find_gpu()):
        return _fail(FAILED, f"no GPU was found, so name one, as in --gpu {USUAL_GPU}")
    try:
        result = _dry_run(arguments, gpu, build_and_count)
        if result.causes:
            raise UnsupportedError("; ".join(result.causes))
    except UnsupportedError as cause:
        return _fail(DECLINED, f"the megakernel cannot run this: {cause}")
    except Exception as error:
        return _fail(FAILED, f"could not build this: {error}")
    cached = sum(was_cached.values())
    print(
        f"{cache_folder()} holds the kernels of {result.model} for the {gpu.name}: "
        f"{len(was_cached) - cached} compiled, {cached} already there."
    )
    return 0


def _build_wide(programs: Sequence["Program"]) -> "Cubins":
    """A step's limit rests on whether these kernels spill. A server finds them in the cache."""
    from vllm_mpk.runtime.build import build_all

    return build_all([x for x in programs if x.is_wide])


def _fail(status: int, message: str) -> int:
    print(f"vllm-mpk: {message}", file=sys.stderr)
    return status


def _dry_run(arguments: Sequence[str], gpu: Gpu, builder: "Builder") -> "DryRun":
    if not importlib.util.find_spec(engine := _engine_of(arguments)):
        extra = " The extra [vllm] brings it." * (engine == "vllm")
        raise ModuleNotFoundError(f"{engine} is not installed.{extra}")
    if engine == "vllm":  # An engine reads its variables as it is imported.
        use_quiet_loopback()
        use_cpu()
    else:
        os.environ.update(SGLANG_VARIABLES)
    with _stdout_to_stderr():
        return _adapter(engine).dry_run(arguments, gpu, builder)


def _engine_of(arguments: Sequence[str]) -> str:
    """Only SGLang spells its model as --model-path. Otherwise vLLM comes first, if it is here."""
    if any(argument.partition("=")[0] == "--model-path" for argument in arguments):
        return "sglang"
    return next(filter(importlib.util.find_spec, ("vllm", "sglang")), "vllm")


def _adapter(engine: str) -> ModuleType:
    return importlib.import_module(f"vllm_mpk.engines.{engine.lower()}.offline.dry_run")


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """This redirects the file descriptor, since native libraries print too."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _architecture(result: "DryRun", arguments: Sequence[str]) -> dict[str, Any]:
    """Says whether it is worth removing the other causes."""
    try:
        cause = _adapter(result.engine).architecture_cause(arguments) if result.causes else None
    except Exception as error:
        return {"supported": None, "cause": f"{type(error).__name__}: {error}"}
    return {"supported": not cause, "cause": cause}


def _report(result: "DryRun", is_gpu_assumed: bool, architecture: dict[str, Any]) -> dict[str, Any]:
    gpu, memory, engine = result.gpu, result.memory, result.engine.lower()
    causes = [*result.causes, *(memory.causes() if memory else ())]
    if architecture["supported"] is False and architecture["cause"] not in causes:
        causes.append(architecture["cause"])
    runs = not causes
    floors = {
        "floor_ms": result.weight_bytes,
        "floor_ms_per_1000_positions": 1000 * result.position_bytes,
    }
    return {
        "supported": runs,
        "causes": causes,
        "architecture": architecture,
        "cautions": result.cautions if runs else [],
        "model": result.model,
        engine: result.release,
        "gpu": gpu.name,
        "gpu_assumed": is_gpu_assumed,
        **{key: round(gpu.floor_ms(size), 4) if runs else None for key, size in floors.items()},
        "program": result.programs[0].size if runs else None,
        "copied_bytes": result.copied_bytes if runs else None,
        "packing": result.packing
        and {
            "enabled": result.packing.is_on,
            "copied_bytes": result.packing.copied_bytes,
            "floor_ms_saved": round(gpu.floor_ms(result.packing.saved_bytes), 4),
        },
        "memory": memory
        and {
            **{x: getattr(memory, x) for x in ("usable_bytes", "weight_bytes", "copied_bytes")},
            "kv_cache_bytes": memory.cache_bytes,
            "kv_cache_tokens": memory.cache_bytes // memory.token_bytes
            if memory.token_bytes
            else None,
        },
        "fp8_floor_ms_saved": result.saved_by_fp8 and round(gpu.floor_ms(result.saved_by_fp8), 4),
        "drafter_to_try": result.drafter_to_try,
        "fallbacks": result.fallbacks,
        f"{engine}_samples": result.without_bursts,
        "speculation": result.speculation,
        "lora": result.lora,
    }


def _describe_packing(enabled: bool, copied_bytes: int, floor_ms_saved: float) -> str:
    effect = f"{floor_ms_saved:.2f} ms off the floor, for {describe_bytes(copied_bytes)} on a GPU"
    return f"on: it takes {effect}" if enabled else f"off: --mpk-pack-weights would take {effect}"


def _describe_memory(kv_cache_tokens: int | None, **sizes: int) -> str:
    words = {name: describe_bytes(size) for name, size in sizes.items()}
    copies = " and copies {copied_bytes}" if sizes["copied_bytes"] else ""
    text = "of {usable_bytes} on a GPU, weights take {weight_bytes}" + copies
    text += "; the KV cache gets at most {kv_cache_bytes}"
    return text.format(**words) + (f", or {kv_cache_tokens:,} tokens" if kv_cache_tokens else "")


def _describe_architecture(supported: bool | None, cause: str | None) -> str:
    if supported is None:
        return f"could not be judged: {cause}"
    if supported:
        return "supported, so the causes lie in the settings, the weights' format or the machine"
    return "not supported in itself, so serve it without --executor mpk"


def _rows(report: dict[str, Any]) -> dict[str, list[str]]:
    engine = "vLLM" if "vllm" in report else "SGLang"
    rows = {
        "Model": [report["model"] or "not read"],
        engine: [report[engine.lower()]],
        "GPU": [report["gpu"] + report["gpu_assumed"] * " (assumed: none was found; see --gpu)"],
    }
    if report["supported"]:
        program = "{operators:,} operators in {tasks:,} tasks".format(**report["program"])
        rows["Megakernel"] = [f"runs it: {program}"]
        rows["Caution"] = report["cautions"]
        if speculation := report["speculation"]:
            rows["Speculation"] = [describe_speculation(speculation)]
        if (lora := report["lora"]) and not lora["declined"]:
            rows["LoRA"] = [describe_lora(lora)]
        unit = "round" if speculation else "token"
        floor = "{floor_ms:.2f} ms per {unit}, and {floor_ms_per_1000_positions:.3f} more"
        floor = floor.format(unit=unit, **report)
        rows["Floor"] = [f"{floor} for each 1,000 tokens of context in the batch"]
        rows["Memory"] = [_describe_memory(**report["memory"])]
        if size := report["copied_bytes"]:
            copy = f"{describe_bytes(size)} on a GPU, of weights that cannot be read in place"
            rows["Copy"] = [copy]
        if packing := report["packing"]:
            rows["Packing"] = [_describe_packing(**packing)]
        if saved := report["fp8_floor_ms_saved"]:
            rows["FP8"] = [f"--quantization fp8 would take about {saved:.2f} ms off the floor"]
        if method := report["drafter_to_try"]:
            gain = f"each accepted draft would save up to {report['floor_ms']:.2f} ms"
            rows["Drafter"] = [f"none: {gain}, and the method {method} needs no other checkpoint"]
        rows |= {
            "Steps on stock": [f"{key}: {steps}" for key, steps in report["fallbacks"].items()],
            "Requests without bursts": report[f"{engine.lower()}_samples"],
        }
    else:
        rows |= {"Megakernel": ["cannot run it"], "Because": report["causes"]}
        rows["Architecture"] = [_describe_architecture(**report["architecture"])]
    return rows
