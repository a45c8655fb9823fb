import asyncio
from datetime import UTC, datetime
from unittest.mock import Mock

import pytest

from saltgate.engine.messages import Allowance
from saltgate.engine.text.parts import ReplyPart
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.interface import JobOutput
from saltgate.gateway.backends.output import Output
from saltgate.gateway.inference import pacing
from saltgate.gateway.inference.pacing import Pacer
from saltgate.gateway.inference.reply import Reply
from tests.support.cluster import eventually


class Purse:
    first_allowance, max_tokens = Allowance(256, final=False), None

    def __init__(self):
        self.tokens, self.hold = 10**6, Mock()

    async def extend(self, tokens, _ended_tokens, _open_choices):
        return max(tokens, min(tokens + 256, self.tokens))


class Paced:
    """A model that runs as far as it is allowed."""

    def __init__(self):
        self.purse, self.produced, self.control = Purse(), 0, JobControl(Purse.first_allowance)
        self.reply = Reply("id", "m", datetime.now(UTC), 1, control=self.control)
        self.pacer = Pacer(self.purse, self.reply)

    @property
    def allowance(self):
        return self.control.allowance

    async def run(self, until=10**6):
        for _ in range(2000):
            if self.produced < min(until, self.allowance.tokens - (not self.allowance.final)):
                self.produced += 1
                self.reply.put(delta := Output(0, [ReplyPart("text", "a")]))
                self.pacer.note(JobOutput(delta, self.produced))
            await asyncio.sleep(0)
        return self.produced


@pytest.fixture
async def paced():
    with (paced := Paced()).pacer:
        yield paced


@pytest.fixture
async def reading(paced):
    task = asyncio.create_task(paced.reply.collect())
    yield
    task.cancel()


async def test_a_reader_that_stalls_stops_the_reply_and_in_the_end_cancels_it(paced, monkeypatch):
    monkeypatch.setattr(pacing, "STALLED_READER_SECONDS", 0.05)
    assert await paced.run() == 255
    await eventually(lambda: paced.control.is_aborted)


@pytest.mark.usefixtures("reading")
async def test_money_that_comes_before_the_last_token_is_used(paced):
    paced.purse.tokens = 300
    assert await paced.run(until=290) == 290
    paced.purse.tokens = 900
    assert (await paced.run(), paced.allowance) == (900, Allowance(900, final=True))
    paced.purse.hold.count_output.assert_called_with(899)
