"""The status and the switch over HTTP, for every engine behind an API server."""

import asyncio
from collections import Counter
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, ValidationError

Status = dict[str, Any]

router = APIRouter(prefix="/v1/mpk")  # vLLM's API key guards /v1


class Switch(BaseModel, strict=True, extra="forbid"):
    enabled: bool


async def call_engines(app: Any, method: str, *args: Any) -> list[Status]:
    """`collective_rpc` would return the first data-parallel engine's reply alone."""
    core = app.state.engine_client.engine_core
    calls = (
        core._call_utility_async("collective_rpc", method, None, args, None, engine=engine)
        for engine in core.core_engines
    )
    replies = zip(core.engine_ranks_managed, await asyncio.gather(*calls), strict=True)
    return [{"engine": rank, **workers[0]} for rank, workers in replies]


def combine(engines: list[Status]) -> Status:
    def total(key: str) -> dict[Any, int]:
        counts: Counter[Any] = Counter()
        for engine in engines:
            counts.update(engine[key])
        return dict(counts)

    return {
        **{key: engines[0][key] for key in ("backend", "device", "program")},
        "enabled": all(engine["enabled"] for engine in engines),
        "declined": next(filter(None, (engine["declined"] for engine in engines)), None),
        **{
            key: sum(engine[key] for engine in engines) for key in ("tokens", "launches", "experts")
        },
        **{key: total(key) for key in ("bursts", "tasks", "fallbacks", "stock_steps")},
        "engines": engines,
    }


@router.get("/status")
async def status(request: Request) -> Status:
    return combine(await call_engines(request.app, "mpk_status"))


@router.post("/enable")
async def enable(request: Request) -> Status:
    """Takes `{"enabled": true}` or `false`, in force from the next step. Returns the status."""
    try:  # whatever the content type, so that a bare `curl -d` backs out
        switch = Switch.model_validate_json(await request.body())
    except ValidationError as error:
        causes = (f"{'.'.join(map(str, x['loc'])) or 'body'}: {x['msg']}" for x in error.errors())
        message = f'Expected {{"enabled": true}} or {{"enabled": false}}; {"; ".join(causes)}'
        raise HTTPException(HTTPStatus.BAD_REQUEST, message) from None
    if switch.enabled and (cause := (await status(request))["declined"]):
        raise HTTPException(
            HTTPStatus.CONFLICT, f"The megakernel was declined at start-up: {cause}"
        )
    return combine(await call_engines(request.app, "mpk_enable", switch.enabled))
