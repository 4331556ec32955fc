"""A run's hold on one server's switch. A flip by anyone else ends the run, and stands.

Each engine counts its flips, and accepts one of ours only if its count is the one that we last
saw. So nothing can come between our read and our write. Our flips also leave the status's
`configured` alone, and a run starts only while the switch is there. Overlapping runs therefore
agree on where it belongs, and the last one that flipped an engine puts it back.
"""

import asyncio
import json
import shlex
from collections.abc import Sequence
from contextlib import suppress

from vllm_mpk.ab.errors import CannotRunError, ForbiddenError, SwitchFlippedError
from vllm_mpk.ab.server import KEY_VARIABLE, Server, Status
from vllm_mpk.serving import admin_key

RESTORE_SECONDS = 30
RETRY_PAUSES = (0, 1, 2)  # These are the seconds before each try at restoring the switch.
_NO_COUNT = -1  # No engine has this count, so an engine that is sent it is left alone.


class Switch:
    def __init__(self, server: Server, found: Status) -> None:
        self.found = found
        self._server = server
        self._enabled: bool = found["enabled"]
        self._counts = _counts(found)
        self._unconfirmed = 0  # An engine may or may not have accepted this many of our flips.
        self._is_borrowed = False

    def require_borrowable(self, may_enable: bool) -> None:
        url, found = self._server.url, self.found
        if found["declined"]:
            cause = self._server.address.quote(found["declined"])
            raise CannotRunError(f"{url} declined the megakernel and serves on stock: {cause}")
        if not self._counts:
            raise CannotRunError(
                f"{url} runs an older vllm-mpk, on which ab could undo someone's roll-back. "
                "Upgrade the server, or compare it with a second --url."
            )
        if found.get("needs_admin_key") and not self._server.address.admin_headers:
            raise CannotRunError(
                f"the switch of {url} needs its admin key. Set {admin_key.VARIABLE} or --admin-key."
            )
        if any(not x["enabled"] == x["configured"] == found["enabled"] for x in found["engines"]):
            raise CannotRunError(
                f"another run has borrowed the switch of {url}. If none is going, it was killed, "
                f"and this puts the switch back: {self._curl(found['configured'])}"
            )
        if not (found["enabled"] or may_enable):
            raise CannotRunError(
                f"the megakernel is switched off on {url}. --allow-enable lets ab switch it on, "
                "for all of the server's users, during half of the run."
            )

    async def flip(self, enabled: bool) -> Status:
        was_borrowed, self._is_borrowed = self._is_borrowed, True
        self._unconfirmed += 1
        try:
            status = await self._server.flip(enabled, self._counts)
        except SwitchFlippedError as refusal:
            self._confirm(refusal.accepted)
            raise
        except ForbiddenError:  # No engine has heard of this flip.
            self._is_borrowed = was_borrowed
            self._unconfirmed -= 1
            raise
        self._confirm([True] * len(self._counts))
        self._enabled = enabled
        return self._checked(status)

    async def check(self) -> Status:
        """Returns the status, unless someone else has flipped the switch."""
        return self._checked(await self._read())

    async def restore(self) -> None:
        """Puts the switch back on every engine where the last flip was this run's."""
        if not self._is_borrowed:
            return
        cause = "the server did not answer"
        with suppress(TimeoutError):
            async with asyncio.timeout(RESTORE_SECONDS):
                for pause in RETRY_PAUSES:
                    await asyncio.sleep(pause)
                    try:
                        if await self._try_to_restore():
                            return
                    except SwitchFlippedError:
                        raise
                    except CannotRunError as error:
                        cause = str(error)
        enabled = self.found["enabled"]
        raise CannotRunError(
            f"could not restore the switch ({cause}). It was {'on' if enabled else 'off'}. "
            f"Unless someone has flipped it since, run:\n{self._curl(enabled)}"
        )

    def _confirm(self, accepted: Sequence[bool]) -> None:
        self._unconfirmed -= 1
        self._counts = [count + more for count, more in zip(self._counts, accepted, strict=True)]

    async def _try_to_restore(self) -> bool:
        """Returns False if a flip came between the read and the write. It can be our own, if we
        abandoned it in flight."""
        engines = (await self._read())["engines"]
        counts = [
            engine["flips"] if self._may_be_ours(engine, count) else _NO_COUNT
            for engine, count in zip(engines, self._counts, strict=False)
        ]
        if set(counts) == {_NO_COUNT}:
            raise SwitchFlippedError(self._server.url)
        self._unconfirmed += 1
        try:
            await self._server.flip(self.found["enabled"], counts)
        except SwitchFlippedError:
            self._unconfirmed -= 1
            return False
        return True

    def _may_be_ours(self, engine: Status, count: int) -> bool:
        """If an operator's flip passes for an unconfirmed one of ours, no harm is done: the test
        of `configured` means that we would only repeat it."""
        is_near = count <= engine["flips"] <= count + self._unconfirmed
        return is_near and engine["configured"] == self.found["enabled"]

    async def _read(self) -> Status:
        if (status := await self._server.status()) is None:
            raise CannotRunError(f"{self._server.url} no longer has a megakernel switch")
        return status

    def _checked(self, status: Status) -> Status:
        is_flipped = status["enabled"] != self._enabled or _counts(status) != self._counts
        if not self._counts:
            # An older server counts no flips, but its tokens reveal one that was undone.
            is_flipped |= self._on_wrong_path(status) != self._on_wrong_path(self.found)
        if is_flipped:
            raise SwitchFlippedError(self._server.url)
        return status

    def _on_wrong_path(self, status: Status) -> int:
        return status["fallbacks"].get("disabled", 0) if self._enabled else status["tokens"]

    def _curl(self, enabled: bool) -> str:
        url = shlex.quote(self._server.url + "/v1/mpk/enable")
        key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if self._server.address.headers else ""
        if self.found.get("needs_admin_key"):
            key += f' -H "{admin_key.HEADER}: ${admin_key.VARIABLE}"'
        return f"curl {url}{key} -d '{json.dumps({'enabled': enabled})}'"


def _counts(status: Status) -> list[int]:
    """Returns each engine's count of flips. The list is empty for an older server."""
    return [engine["flips"] for engine in status["engines"]] if "flips" in status else []
