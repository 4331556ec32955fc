"""The status and the switch over HTTP, for every engine behind an API server."""

from collections import Counter
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, ValidationError

Status = dict[str, Any]
# Sets every engine's switch, unless it is given None, and returns their statuses.
Engines = Callable[[bool | None], Awaitable[list[Status]]]


class Switch(BaseModel, strict=True, extra="forbid"):
    enabled: bool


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


def make_router(engines: Engines) -> APIRouter:
    router = APIRouter(prefix="/v1/mpk")  # the server's API key guards /v1

    @router.get("/status")
    async def status() -> Status:
        return combine(await engines(None))

    @router.post("/enable")
    async def enable(request: Request) -> Status:
        """Takes `{"enabled": true}` or `false`, in force from the next step. Returns the status."""
        enabled = _read_switch(await request.body())
        if enabled and (cause := (await status())["declined"]):
            raise HTTPException(
                HTTPStatus.CONFLICT, f"The megakernel was declined at start-up: {cause}"
            )
        return combine(await engines(enabled))

    return router


def _read_switch(body: bytes) -> bool:
    """Whatever the content type, so that a bare `curl -d` backs out."""
    try:
        return Switch.model_validate_json(body).enabled
    except ValidationError as error:
        causes = (f"{'.'.join(map(str, x['loc'])) or 'body'}: {x['msg']}" for x in error.errors())
        message = f'Expected {{"enabled": true}} or {{"enabled": false}}; {"; ".join(causes)}'
        raise HTTPException(HTTPStatus.BAD_REQUEST, message) from None
