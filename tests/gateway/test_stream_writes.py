"""From an engine's frames to the writes that a client gets, by the order of events and never by time."""

import asyncio
import json
from base64 import b64decode
from datetime import UTC, datetime
from unittest.mock import Mock

import pytest
from botocore.eventstream import EventStreamBuffer

from saltgate.billing.prices.tokens import Tokens
from saltgate.engine import SamplingParams
from saltgate.engine.distributed.framing import frame
from saltgate.engine.messages import Abort, Allowance, Delta, Finished, ModelInfo, Started, TierTokens
from saltgate.engine.text.parts import ReplyPart
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.engine_job import EngineJob
from saltgate.gateway.backends.interface import Job, JobOutput, JobStarted, Rendered
from saltgate.gateway.backends.link import EngineLink
from saltgate.gateway.backends.output import Output
from saltgate.gateway.dialects.anthropic.answer import message_events
from saltgate.gateway.dialects.anthropic.call import MessagesCall
from saltgate.gateway.dialects.bedrock import event_stream
from saltgate.gateway.dialects.bedrock.answer import chunk_events, converse_events
from saltgate.gateway.dialects.openai.chat import ChatCall
from saltgate.gateway.dialects.openai.completions import CompletionCall
from saltgate.gateway.dialects.openai.response import respond
from saltgate.gateway.dialects.openai.responses.answer import Answer
from saltgate.gateway.dialects.openai.responses.call import ResponsesCall
from saltgate.gateway.dialects.shared import KEEP_ALIVE, ending_in_error, named_event
from saltgate.gateway.errors import ApiError, model_failed
from saltgate.gateway.http.replies import ReplyResponse
from saltgate.gateway.inference.reply import Reply

INFO = ModelInfo(100, 100, "", 1, TierTokens(0, 0, 0))
ASK = {"model": "m", "stream": True}
CHAT = ASK | {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}


def chat(reply):
    call = ChatCall.parse(CHAT)
    return respond(call, call.choices(), reply)


def completions(reply):
    call = CompletionCall.parse(ASK | {"prompt": "Hi"})
    return respond(call, call, reply)


def responses(reply):
    return Answer(ResponsesCall.parse(ASK | {"input": "Hi"}), [], reply, Mock(is_offered=False)).respond()


def anthropic(reply):
    events = message_events(MessagesCall.parse(CHAT), reply, 60)
    return ReplyResponse(reply, ending_in_error(events, named_event, lambda _: b"\n"), "", {})


def converse(reply):
    return bedrock(reply, converse_events(None, reply))


def invoke(reply):
    return bedrock(reply, chunk_events(MessagesCall.parse(CHAT), reply))


def bedrock(reply, events):
    frames = ending_in_error(events, event_stream.event_frame, event_stream.exception_frame)
    return ReplyResponse(reply, frames, "", {})


def events_in(write):
    if write.startswith((b"data:", b"event:")):
        lines = write.decode().splitlines()  # which also splits where many clients would
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    (buffer := EventStreamBuffer()).add_data(write)
    events = [json.loads(message.payload) for message in buffer]
    return [json.loads(b64decode(one["bytes"])) if "bytes" in one else one for one in events]


def text_in(event):
    event = (event.get("choices") or [event])[0]
    delta = event.get("delta", event)
    return delta if isinstance(delta, str) else delta.get("content") or delta.get("text")


async def turns():
    """Lets the event loop do all that needs no timer."""
    for _ in range(10):
        await asyncio.sleep(0)


class Client:
    def __init__(self, dialect, choices=1):
        self.reply, self.writes = Reply("req_1", "m", datetime.now(UTC), choices), []
        self.is_reading = asyncio.Event()
        self.is_reading.set()
        self.task = asyncio.create_task(dialect(self.reply)({}, asyncio.Future, self._send))

    async def _send(self, message):
        if message.get("body"):
            self.writes.append(message["body"])
            await self.is_reading.wait()

    def take(self, event):
        if isinstance(event, JobStarted):
            self.reply.start(Tokens(1))
        elif isinstance(event, JobOutput):
            self.reply.put(event.output)

    async def new_writes(self):
        """The pieces of text in each."""
        await turns()
        writes, self.writes = self.writes, []
        return [[text for event in events_in(write) if (text := text_in(event))] for write in writes]


class Engine:
    def __init__(self):
        self.socket, self.writer = asyncio.StreamReader(), Mock(is_closing=lambda: False)
        self.link = EngineLink(self._connect, INFO)
        self.socket.feed_data(frame(INFO))

    async def _connect(self):
        return self.socket, self.writer

    async def run(self, name, emit):
        control, sampling = JobControl(Allowance(9, final=True)), SamplingParams()
        job = Job(request_id=name, rendered=Rendered([1], 1), sampling=sampling, salt=b"", control=control)
        running = asyncio.create_task(EngineJob(job, emit).run_on(self.link))
        await turns()
        return running

    def step(self, *events):
        self.socket.feed_data(frame(events))


def token(text, name="a", reason=None):
    return Delta(f"{name}/0", 0, [1], text, [], reason)


@pytest.fixture
async def engine():
    others, engine = asyncio.all_tasks(), Engine()
    listening = asyncio.create_task(engine.link.run())
    await turns()
    yield engine
    for task in {listening, *asyncio.all_tasks()} - others - {asyncio.current_task()}:
        task.cancel()
    await turns()


@pytest.mark.parametrize("dialect", [chat, completions, responses, anthropic, converse, invoke])
async def test_ready_tokens_make_one_write_and_a_lone_one_is_not_held_back(engine, dialect):
    client = Client(dialect)
    await engine.run("a", client.take)

    engine.step(Started("a/0", 0), token("first"))
    assert await client.new_writes() == [["first"]]  # with the stream's opening

    for lone in ("alone", 'a "line"\n\u2028é'):
        engine.step(token(lone))
        assert await client.new_writes() == [[lone]]

    engine.step(token("one"), token("two"))
    engine.step(token("three"))
    assert await client.new_writes() == [["one", "two", "three"]]

    client.is_reading.clear()
    for text in ("taken", "waits", "also waits"):
        engine.step(token(text))
        await turns()
    client.is_reading.set()
    assert await client.new_writes() == [["taken"], ["waits", "also waits"]]

    engine.step(token("shown"), token("not billed yet", reason="stop"), Finished("a/0", 0, 1, 11, False))
    assert await client.new_writes() == [["shown"]]


async def test_what_came_before_a_failure_is_written_before_it():
    client = Client(chat, choices=2)
    client.reply.start(Tokens(1))
    for choice, kind in [(0, "text"), (1, "text"), (1, "reasoning"), (0, "text")]:
        client.reply.put(Output(choice, [ReplyPart(kind, "a")]))
    client.reply.end(model_failed("It broke."))
    await client.task
    *chunks, failure = events_in(b"".join(client.writes))
    assert [(one["choices"][0]["index"], one["choices"][0]["delta"]) for one in chunks[2:]] == [
        (0, {"content": "a"}),
        (1, {"content": "a"}),
        (1, {"reasoning_content": "a"}),
        (0, {"content": "a"}),
    ]
    assert "It broke." in failure["error"]["message"]


async def test_a_stream_that_was_kept_alive_names_the_fallback_that_takes_over():
    call = ChatCall.parse(CHAT)
    client = Client(lambda reply: respond(call, call.choices(), reply, patience=0))
    await turns()
    assert client.writes[0] == KEEP_ALIVE
    assert client.reply.can_restart
    client.reply.restart("fallback", client.reply.control, [])
    client.reply.start(Tokens(1))
    for text in "ab":
        client.reply.put(Output(0, [ReplyPart("text", text)]))
    await turns()
    assert [(one["model"], text_in(one)) for one in events_in(client.writes[-1])] == [
        ("fallback", "a"),
        ("fallback", "b"),
    ]
    assert not client.reply.can_restart
    client.task.cancel()


async def test_a_reader_has_caught_up_only_once_all_its_writes_are_taken():
    client = Client(chat)
    client.is_reading.clear()
    client.reply.start(Tokens(1))
    client.reply.put(Output(0, [ReplyPart("text", "a")]))
    await turns()
    pacing = asyncio.create_task(client.reply.wait_until_caught_up())
    await turns()
    assert not pacing.done()
    client.is_reading.set()
    await turns()
    assert pacing.done()
    client.task.cancel()


async def test_a_reader_that_is_far_behind_gets_every_output_in_writes_of_a_bounded_size():
    client, texts = Client(completions), [str(number) for number in range(300)]
    client.reply.start(Tokens(1))
    for text in texts:
        client.reply.put(Output(0, [ReplyPart("text", text)]))
    assert await client.new_writes() == [texts[:128], texts[128:256], texts[256:]]
    client.task.cancel()


async def test_a_request_that_cannot_take_its_token_fails_alone(engine):
    broken, sound = (
        await engine.run("a", Mock(side_effect=KeyError)),
        await engine.run("b", (got := []).append),
    )
    engine.step(token("x"), token("x"), token("y", "b", "stop"), Finished("b/0", 0, 1, 1, False))
    with pytest.raises(ApiError, match="could not be carried out"):
        await broken
    await sound
    assert (got[0].output.text, got[1].output_tokens) == ("y", 1)
    engine.writer.write.assert_called_with(frame(Abort("a/0")))
    engine.step(Finished("a/0", 0, 1, 2, True))
    await turns()
    assert (engine.link.is_ready, engine.link.requests) == (True, 0)
