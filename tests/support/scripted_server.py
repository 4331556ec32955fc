"""A server for `ab` with the real switch and routes, whose answers and timing a test scripts."""

import asyncio
import json
import logging
import socket
import threading
from collections import Counter
from contextlib import contextmanager

import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from vllm_mpk.serving.http import make_router
from vllm_mpk.serving.supervisor import Supervisor

KEY = "sk-very/secret"
LOGGER = logging.getLogger(__name__)


class ScriptedServer:
    """An answer is one token, then the rest in bursts of four."""

    def __init__(self):
        self.reset()
        self._app = FastAPI()
        self._app.include_router(make_router(self._engines, LOGGER))
        self._app.get("/v1/models")(lambda: {"data": [{"id": "base"}, {"id": "adapter"}]})
        for path in ("/v1/completions", "/v1/chat/completions"):
            self._app.post(path)(self._complete)

    def reset(self, engines=2):
        self.engines = [Supervisor("vLLM", LOGGER, None) for _ in range(engines)]
        self.tokens, self.fallbacks, self.fallback_reason = 0, Counter(), None
        self.requests, self.authorizations = [], set()
        # These two may return a response, which is then sent in place of the usual one.
        self.on_request = lambda number: None
        self.on_route = lambda path: None
        # This runs just before a read or a flip reaches an engine.
        self.on_engine_call = lambda index, flip: None

    def flip(self, enabled):
        """This is the operator's flip, on every engine at once."""
        for engine in self.engines:
            engine.enable(enabled)

    def each(self, key):
        return [engine.status(torch.device("cpu"))[key] for engine in self.engines]

    async def __call__(self, scope, receive, send):
        authorization = Request(scope).headers.get("Authorization")
        self.authorizations.add(authorization)
        if authorization != f"Bearer {KEY}":
            app = JSONResponse({"error": f"bad key {authorization}"}, 401)
        else:
            app = self.on_route(scope["path"]) or self._app
        await app(scope, receive, send)

    async def _engines(self, flip):
        statuses = []
        for index, engine in enumerate(self.engines):
            self.on_engine_call(index, flip)
            accepted = {"accepted": engine.enable(*flip.arguments(index))} if flip else {}
            statuses.append(engine.status(torch.device("cpu")) | accepted)
        statuses[0].update(tokens=self.tokens, fallbacks=self.fallbacks)
        return statuses

    async def _complete(self, request: Request):
        body, enabled = await request.json(), self.engines[0].enabled
        self.requests.append({**body, "enabled": enabled})
        return self.on_request(len(self.requests)) or StreamingResponse(self._answer(body, enabled))

    async def _answer(self, body, enabled):
        tokens, choices = body.get("max_tokens") or body["max_completion_tokens"], body.get("n", 1)
        for _ in range(1 + tokens // 4):
            for index in range(choices):
                yield event({"choices": [{"index": index, "text": f"{enabled} {KEY} "}]})
            await asyncio.sleep(0.001)
        if reason := self.fallback_reason if enabled else "disabled":
            self.fallbacks[reason] += choices * (tokens - 1)
        else:
            self.tokens += choices * (tokens - 1)
        usage = {"prompt_tokens": 1, "completion_tokens": choices * tokens}
        yield event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"


def event(chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def error(message, status=500):
    return JSONResponse({"error": {"message": message}}, status)


@contextmanager
def scripted_server():
    server = ScriptedServer()
    config = uvicorn.Config(server, lifespan="off", loop="asyncio", log_config=None, ws="none")
    runner = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=runner.run, args=([listener],))
        thread.start()
        try:
            yield server
        finally:
            runner.should_exit = runner.force_exit = True
            thread.join()
