"""`vllm-mpk status` and `vllm-mpk switch`: clients of a running server. They need no engine."""

import asyncio
import json
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping

from vllm_mpk.ab.errors import CannotRunError
from vllm_mpk.ab.server import Address, Server, Status, open_session
from vllm_mpk.cli.common import describe_lora, describe_speculation, print_rows
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.serving.path_choice import REASONS, SAMPLER_REASONS

FAILED = 1
TOP_REASONS = 3


def run(args: Namespace) -> int:
    try:
        address = Address.of(args.url, args)
        enabled = args.position == "on" if args.command == "switch" else None
        status = asyncio.run(_ask(address, enabled))
    except CannotRunError as error:
        print(f"vllm-mpk: {error}", file=sys.stderr)
        return FAILED
    if args.command == "switch":
        print(f"The megakernel is {args.position} at {address.url}, from the next step.")
    elif args.json:
        print(json.dumps(status, indent=2))
    else:
        print_rows({name: [*map(address.quote, x)] for name, x in _rows(status).items()})
    return 0


async def _ask(address: Address, enabled: bool | None) -> Status:
    """A flip reads nothing first, so that a roll-back waits for nothing."""
    async with open_session() as session:
        server = Server(session, address)
        status = await (server.status() if enabled is None else server.flip(enabled))
    if isinstance(status, dict) and status.get("engines"):
        return status
    raise CannotRunError(f"{address.url} has no megakernel switch. Start it with --executor mpk.")


def _rows(status: Status) -> dict[str, list[str]]:
    """SGLang and older servers lack some keys, whose rows stay empty."""
    versions = [f"{name} {version}" for name, version in (status.get("versions") or {}).items()]
    device = f"{status['device']}, {_counted(len(status['engines']), 'engine')}"
    if status["backend"] == "reference":
        device += ", on the reference executor"
    on_stock = sum(status["fallbacks"].values())
    return {
        "Switch": [*_switch(status)],
        "Versions": [", ".join(versions), status.get("forward_only") or ""],
        "Device": [device],
        "Settings": [_settings(status["settings"])] if status.get("settings") else [],
        "Speculation": [*_speculation(status)],
        "LoRA": [describe_lora(lora)] if (lora := status["program"].get("lora")) else [],
        "Decode tokens": [_share(status["tokens"], on_stock)],
        "Time by path": [*_times(status.get("steps", {}), status.get("step_seconds", {}))],
        "Tokens on stock": [*_top(status["fallbacks"], REASONS)],
        "Engine's sampler": [*_top(status.get("engine_sampled", {}), SAMPLER_REASONS)],
    }


def _switch(status: Status) -> Iterator[str]:
    engines = status["engines"]
    on = sum(engine["enabled"] for engine in engines)
    yield {0: "off", len(engines): "on"}.get(on, f"on in {on} of {len(engines)} engines")
    if status["declined"]:
        yield f"declined: {status['declined']}"
    if any(x["enabled"] != x.get("configured", x["enabled"]) for x in engines):
        yield f"borrowed, as by `ab`: it belongs {'on' if status['configured'] else 'off'}"
    if status.get("needs_admin_key"):
        yield "a flip needs the admin key"


def _settings(settings: Mapping[str, object]) -> str:
    def flag(name: str, value: object) -> str:
        option = f"mpk-{name.replace('_', '-')}"
        if isinstance(value, bool):
            return f"--{option}" if value else f"--no-{option}"
        return f"--{option} {value}"

    flags = (flag(name, x) for name, x in settings.items() if x != getattr(Settings, name, None))
    return " ".join(flags) or "the defaults"


def _speculation(status: Status) -> Iterator[str]:
    if speculation := status["program"].get("speculation"):
        yield describe_speculation(speculation)


def _share(megakernel: int, stock: int) -> str:
    if not (total := megakernel + stock):
        return "none yet"
    return f"{megakernel / total:.1%} on the megakernel ({megakernel:,} of {total:,})"


def _times(steps: Mapping[str, int], seconds: Mapping[str, float]) -> Iterator[str]:
    total = sum(seconds.values())
    for path, count in steps.items():
        if count and total:
            each = f"{_counted(count, 'step')} of {1e3 * seconds[path] / count:,.2f} ms"
            yield f"{path}: {seconds[path] / total:.1%} ({seconds[path]:,.1f} s in {each})"


def _top(tokens: Mapping[str, int], meanings: Mapping[str, str]) -> Iterator[str]:
    for reason, count in (+Counter(tokens)).most_common(TOP_REASONS):
        yield f"{count:,} {reason}" + (f": {meanings[reason]}" if reason in meanings else "")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
