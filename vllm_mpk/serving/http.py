"""The status and the switch over HTTP, for every engine behind an API server."""

import ipaddress
from collections import Counter
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from logging import Logger
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import APIRouter, HTTPException, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, ValidationError

from vllm_mpk.serving import admin_key

Status = dict[str, Any]
_REFUSED = "Refused a flip for %s: %r"
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]  # The engines' messages carry no more.


class Flip(BaseModel, strict=True, extra="forbid"):
    """The body of a request to set the switch.

    `if_flips` makes it a compare-and-set. Each engine checks its own entry, so no lock is needed
    across engines or API servers: an unconditional flip has the last word on every engine,
    whichever of the two requests reaches that engine first.
    """

    enabled: bool
    if_flips: list[_Int64] | None = None

    def arguments(self, engine: int) -> tuple[bool, int | None]:
        """Returns the arguments of `Supervisor.enable` for the engine at this index."""
        return self.enabled, None if self.if_flips is None else self.if_flips[engine]


# This returns every engine's status. If it is given a flip, it sends that to each engine first,
# and each status says whether the engine `accepted` it.
Engines = Callable[[Flip | None], Awaitable[list[Status]]]


def make_router(engines: Engines, logger: Logger, admin_digest: bytes | None = None) -> APIRouter:
    router = APIRouter(prefix="/v1/mpk")  # The server's API key guards /v1.
    access = {"needs_admin_key": admin_digest is not None}

    @router.get("/status")
    async def status() -> Status:
        return _combine(await engines(None)) | access

    @router.post("/enable", response_model=Status)
    async def enable(request: Request) -> Status | JSONResponse:
        """Takes `{"enabled": true}` or `false`, in force from the next step. Returns the status."""
        try:
            _require_allowed_origin(request)
            _require_admin_key(request, admin_digest)
            flip = _read_flip(await request.body())
            await _require_possible(flip, engines)
        except HTTPException as error:
            logger.warning(_REFUSED, _client(request), error.detail)
            raise
        # The log comes first, so that it also has a flip that an engine's failure cuts short.
        body = flip.model_dump_json(exclude_none=True)
        logger.info("Flipping the megakernel's switch to %s for %s.", body, _client(request))
        statuses = await engines(flip)
        accepted = [status.pop("accepted") for status in statuses]
        if all(accepted):
            return _combine(statuses) | access
        flips = [status["flips"] for status in statuses]
        message = f"Someone else flipped the switch: the counts are {flips}, not {flip.if_flips}"
        logger.warning(_REFUSED, _client(request), message)
        conflict = {"error": {"message": message}, "accepted": accepted}
        return JSONResponse(conflict, HTTPStatus.CONFLICT)

    return router


async def _require_possible(flip: Flip, engines: Engines) -> None:
    if not flip.enabled and flip.if_flips is None:
        return  # A roll-back waits for nothing.
    status = _combine(await engines(None))
    if flip.enabled and (cause := status["declined"]):
        message = f"The megakernel was declined: {cause}"
        raise HTTPException(HTTPStatus.CONFLICT, message)
    if flip.if_flips is not None and len(flip.if_flips) != len(status["engines"]):
        message = f"if_flips needs a count for each of the {len(status['engines'])} engines"
        raise HTTPException(HTTPStatus.BAD_REQUEST, message)


def _combine(engines: list[Status]) -> Status:
    def total(key: str) -> dict[Any, int]:
        counts: Counter[Any] = Counter()
        for engine in engines:
            counts.update(engine[key])
        return dict(counts)

    counters = ("flips", "tokens", "prompt_tokens", "launches", "wide_steps", "experts")
    return {
        **{key: engines[0][key] for key in ("backend", "device", "forward_only", "program")},
        **{key: engines[0].get(key) for key in ("versions", "settings", "start_up")},
        **{key: all(engine[key] for engine in engines) for key in ("enabled", "configured")},
        "declined": next(filter(None, (engine["declined"] for engine in engines)), None),
        **{key: sum(engine[key] for engine in engines) for key in counters},
        **{key: total(key) for key in ("bursts", "tasks", "fallbacks", "stock_steps")},
        **{key: total(key) for key in ("engine_sampled", "steps", "step_seconds")},
        "engines": engines,
        "itl": _combine_itl([itl for engine in engines if (itl := engine.get("itl"))]),
    }


def _combine_itl(paced: list[Status]) -> Status | None:
    totals = {key: sum(itl[key] for itl in paced) for key in ("mixed", "missed", "held")}
    return paced[0] | totals if paced else None


def _read_flip(body: bytes) -> Flip:
    """The content type is ignored, so that a bare `curl -d` can roll back."""
    try:
        return Flip.model_validate_json(body)
    except ValidationError as error:
        causes = (f"{'.'.join(map(str, x['loc'])) or 'body'}: {x['msg']}" for x in error.errors())
        message = f'Expected {{"enabled": true}} or {{"enabled": false}}; {"; ".join(causes)}'
        raise HTTPException(HTTPStatus.BAD_REQUEST, message) from None


def _require_admin_key(request: Request, digest: bytes | None) -> None:
    key = request.headers.get(admin_key.HEADER)
    if digest is None or admin_key.matches(key or "", digest):
        return
    problem = "is missing" if key is None else "is wrong"
    raise HTTPException(
        HTTPStatus.FORBIDDEN,
        f"Only the admin key flips this switch, and it {problem}. Send it as {admin_key.HEADER}, "
        f"or give vllm-mpk {admin_key.VARIABLE} or --admin-key.",
    )


def _require_allowed_origin(request: Request) -> None:
    """A browser names the page's origin in every POST, and other clients name none.

    CORS alone does not protect the switch. It hides the answer to a plain POST from the page, but
    the request has had its effect by then.
    """
    origin = request.headers.get("origin")
    if origin is None or origin in _named_origins(request) or _is_own_page(origin, request):
        return
    raise HTTPException(
        HTTPStatus.FORBIDDEN,
        f"A web page at {origin} may not flip the switch: the server does not allow that origin "
        "by name. Use a client such as curl.",
    )


def _named_origins(request: Request) -> set[str]:
    """Servers allow `*` by default, and any page can send `null`, so neither names an origin."""
    return {
        origin
        for middleware in request.app.user_middleware
        if middleware.cls is CORSMiddleware
        for origin in middleware.kwargs.get("allow_origins", ())
    } - {"*", "null"}


def _is_own_page(origin: str, request: Request) -> bool:
    """Says whether the page, such as /docs, is known to have come from this server.

    By DNS rebinding, a foreign page can point its own name at this server, and then its origin
    matches the Host header too. It cannot do that with an IP address or with localhost.
    """
    if origin != f"{request.scope['scheme']}://{request.headers.get('host')}":
        return False
    try:
        host = urlsplit(origin).hostname or ""
        return host == "localhost" or bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _client(request: Request) -> str:
    address = f"{request.client.host}:{request.client.port}" if request.client else "a local socket"
    return f"{address} ({request.headers.get('user-agent', 'no user agent')[:100]!r})"
