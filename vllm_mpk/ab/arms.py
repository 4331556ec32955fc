"""The two sides of a comparison: one server with its switch off and on, or two servers."""

import asyncio
import json
import shlex
from dataclasses import dataclass

from vllm_mpk.ab.errors import CannotRunError
from vllm_mpk.ab.server import Server, Status


@dataclass(frozen=True)
class Arm:
    name: str
    server: Server
    model: str
    found: Status | None  # before the run; None without the plugin
    switch: bool | None = None  # where its turns put the switch; None leaves it alone

    async def take_over(self) -> Status | None:
        if self.switch is None:
            return await self.status()
        return await self.server.enable(self.switch)

    async def status(self) -> Status | None:
        return self.found and await self.server.status()

    @property
    def is_enabled(self) -> bool:
        """Where the switch should stay throughout its turns."""
        return bool(self.found and self.found["enabled"]) if self.switch is None else self.switch


async def find_arms(servers: list[Server], model: str | None) -> list[Arm]:
    """The baseline, then the candidate. Changes nothing on a server."""
    found = [(server, await server.model(model), await server.status()) for server in servers]
    if len(found) == 2:
        return [Arm("baseline", *found[0]), Arm("candidate", *found[1])]
    server, _, status = found[0]
    if status is None:
        raise CannotRunError(
            f"{server.url} has no megakernel switch. Start it with --executor mpk, "
            "or give a second --url."
        )
    if status["declined"]:
        cause = server.address.quote(status["declined"])
        raise CannotRunError(f"{server.url} declined the megakernel and serves on stock: {cause}")
    return [Arm("stock", *found[0], switch=False), Arm("megakernel", *found[0], switch=True)]


async def restore(arm: Arm) -> str | None:
    """Puts the switch back as it was found. If that fails, returns what the user must be told."""
    if arm.switch is None or arm.found is None:
        return None
    enabled = arm.found["enabled"]
    for pause in (0, 1, 2):
        await asyncio.sleep(pause)
        try:
            await arm.server.enable(enabled)
        except CannotRunError as error:
            cause = error
        else:
            return None
    key = ' -H "Authorization: Bearer $OPENAI_API_KEY"' if arm.server.address.headers else ""
    return (
        f"could not restore the switch ({cause}). It was {'on' if enabled else 'off'}. Run:\n"
        f"curl {shlex.quote(arm.server.url + '/v1/mpk/enable')}{key} "
        f"-H 'Content-Type: application/json' -d '{json.dumps({'enabled': enabled})}'"
    )
