"""A run's hold on the switch, with another flip at every point where one can come."""

import asyncio
import itertools
from contextlib import suppress

import pytest
from scripted_server import KEY, error, scripted_server

from vllm_mpk.ab.errors import CannotRunError, SwitchFlippedError
from vllm_mpk.ab.server import Address, Server, open_session
from vllm_mpk.ab.switch import Switch


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("vllm_mpk.ab.switch.RETRY_PAUSES", (0, 0, 0))


def with_client(server, script):
    async def main():
        async with open_session() as session:
            return await script(Server(session, Address.parse(server.url, KEY)))

    return asyncio.run(main())


async def borrow(client):
    switch = Switch(client, await client.status())
    switch.require_borrowable(may_enable=True)
    return switch


async def run(switch):
    """Makes a run's calls, and yields after each. The last value says whether the run finished."""
    is_finished = False
    with suppress(SwitchFlippedError):
        for enabled in (False, True, False):
            await switch.flip(enabled)
            yield None
            await switch.check()
            yield None
        is_finished = True
    try:
        await switch.restore()
    except SwitchFlippedError:
        is_finished = False
    yield is_finished


async def finish(steps):
    return [step async for step in steps][-1]


@pytest.mark.parametrize("delays", [[0], [0, 3], [3, 0]], ids=str)
@pytest.mark.parametrize(("found", "wanted"), [(True, False), (True, True), (False, True)])
def test_an_operators_flip_stands_and_ends_the_run_wherever_it_falls(server, found, wanted, delays):
    """The flip reaches each engine that many of the run's calls late."""

    async def script(client, moment):
        server.reset(len(delays))
        server.flip(found)
        switch, calls, reached = await borrow(client), [0] * len(delays), set()

        def interfere(index, flip):
            if calls[index] == moment + delays[index]:
                server.engines[index].enable(wanted)
                reached.add(index)
            calls[index] += 1

        server.on_engine_call = interfere
        is_finished = await finish(run(switch))
        if not reached:
            assert is_finished and set(server.each("enabled")) == {found}
            return False
        assert not is_finished and all(server.engines[i].enabled == wanted for i in reached)
        return True

    async def every_moment(client):
        for moment in itertools.count():
            if not await script(client, moment):
                return moment

    assert with_client(server, every_moment) == 12  # A flip is two calls, and a read is one.


@pytest.mark.parametrize("found", [True, False])
def test_overlapping_runs_leave_the_switch_as_it_was_and_one_finishes(server, found):
    async def script(client):
        refused = 0
        for reads_at, lag, order in itertools.product(range(7), range(3), (1, -1)):
            server.reset()
            server.flip(found)
            first = run(await borrow(client))
            steps = [await anext(first) for _ in range(reads_at)]
            try:
                second = run(await borrow(client))
            except CannotRunError as refusal:
                assert "another run has borrowed" in str(refusal)
                refused += 1
                steps.append(await finish(first))
            else:
                steps += [await anext(first, None) for _ in range(lag)]
                for _ in range(7):
                    steps += [await anext(each, None) for each in (first, second)[::order]]
            assert True in steps and server.each("enabled") == [found] * 2
        return refused

    assert 0 < with_client(server, script) < 42


def test_two_runs_that_win_one_engine_each_both_give_it_back(server):
    async def script(client):
        server.reset()
        first, second = await borrow(client), await borrow(client)
        # Each run's flip reaches one engine ahead of the other's.
        for switch, counts in ((first, [0, -1]), (second, [-1, 0])):
            server.on_engine_call = lambda _, flip, counts=counts: (
                flip and setattr(flip, "if_flips", counts)
            )
            with pytest.raises(SwitchFlippedError):
                await switch.flip(False)
        server.on_engine_call = lambda *_: None
        assert server.each("enabled") == [False, False]
        for switch in (first, second):
            with suppress(SwitchFlippedError):
                await switch.restore()

    with_client(server, script)
    assert server.each("enabled") == [True, True]


@pytest.mark.parametrize("lands_at", range(4))
@pytest.mark.parametrize("is_rolled_back", [False, True])
def test_a_flip_whose_answer_was_lost_cannot_outlive_the_run(server, lands_at, is_rolled_back):
    """The flip lands before one of the three calls that restore the switch, or after them all."""

    async def script(client):
        server.reset(engines=1)
        switch, calls, (engine,) = await borrow(client), itertools.count(), server.engines
        server.on_route = lambda path: error("gateway time-out", 504)
        with pytest.raises(CannotRunError, match="504"):
            await switch.flip(False)
        server.on_route = lambda path: None
        server.on_engine_call = lambda *_: next(calls) == lands_at and engine.enable(False, 0)
        if is_rolled_back:  # Its count is the one that the lost flip would have made.
            server.flip(False)
        with suppress(SwitchFlippedError):
            await switch.restore()
        assert not engine.enable(False, 0)

    with_client(server, script)
    assert server.each("enabled") == [not is_rolled_back]
