import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Literal, NamedTuple

import msgspec
import structlog

from saltgate.engine import messages
from saltgate.engine.distributed.framing import READ_SIZE, FrameReader, frame
from saltgate.engine.distributed.handshake import OtherVersionError
from saltgate.engine.messages import LAST_EVENTS, Event, Failed, ModelInfo, Occupancy, RetainedRange
from saltgate.engine.text.chat_images import NO_IMAGES, PromptImages
from saltgate.engine.vision.tiles import PromptTile
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.pixels import PixelSender
from saltgate.gateway.backends.throughput import Throughput

_RECONNECT_SECONDS = 0.1
_SLACK_SECONDS = 0.25  # on the deadline for an engine's next frame, or each step would set a timer

_log = structlog.get_logger()

_frames: msgspec.msgpack.Decoder[list[Event] | Occupancy] = msgspec.msgpack.Decoder(list[Event] | Occupancy)

_Request = messages.Generate | messages.Encode
_Opening = _Request | messages.Probe
_PROGRESS = messages.Delta, messages.Started, messages.PromptLogprobs
Receive = Callable[[messages.Progress], None]
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Condition = Literal["ready", "draining", "down"]


class Lost(Failed, frozen=True):
    """The last event of whatever an engine had when the connection to it ended."""

    message: str = "The model's engine stopped."


class EngineLoad(NamedTuple):
    """An engine's latest `report`, while it is connected. One in a pool has its `replica`'s number."""

    condition: Condition
    report: messages.Load | None = None
    prompt_tokens_per_second: float = 0
    output_tokens_per_second: float = 0
    replica: int | None = None


class EngineLink:
    """A worker's connection to one engine, made again whenever it ends.

    An engine's supervisor ends one that hangs. In case it cannot, the link gives up on one that is silent
    for longer than any step may take. `on_change` is called when `is_ready` or `occupancy` may have changed.
    """

    def __init__(
        self,
        connect: Callable[[], Awaitable[Streams]],
        info: ModelInfo,
        on_change: Callable[[], object] = lambda: None,
    ) -> None:
        self.info = info
        self.occupancy = Occupancy.when_empty(info)
        self._on_change = on_change
        self._connect = connect
        self._epochs: dict[str, int] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._queues: dict[str, asyncio.Queue[Event]] = {}  # by request
        self._receivers: dict[str, Receive] = {}  # likewise, and their progress goes past the queue
        self._questions = count()
        self._own_requests = self._others_requests = 0
        self._prompts, self._outputs = Throughput(), Throughput()

    @property
    def is_ready(self) -> bool:
        return self._writer is not None

    @property
    def requests(self) -> int:
        """The engine's load: this worker's requests now, and all other workers' a moment ago."""
        return self._own_requests + self._others_requests

    def loads(self) -> list[EngineLoad]:
        if not self.is_ready:
            return [EngineLoad("down")]
        return [EngineLoad("ready", self.occupancy.load, self._prompts.per_second, self._outputs.per_second)]

    async def cached_tokens(
        self,
        prompt: Sequence[int],
        salt: bytes,
        tiles: list[PromptTile],
        renewed: Sequence[RetainedRange] = (),
    ) -> int:
        # The engine answers before it reads on, so other workers may use the same id.
        probe = messages.Probe(f"question/{next(self._questions)}", prompt, salt, tiles, list(renewed))
        answer = await self._open(probe).get()
        return answer.tokens if isinstance(answer, messages.Cached) else 0

    def purge(self, epochs: Mapping[str, int]) -> None:
        self._epochs |= epochs
        self._write(messages.PurgeOwners(dict(epochs)))

    async def generate(
        self,
        request: messages.Generate,
        control: JobControl,
        receive: Receive,
        images: PromptImages = NO_IMAGES,
    ) -> Event:
        """Returns the request's last event. Changes to `control` are passed on meanwhile.

        `receive` is called as its progress is read from the socket, so no task wakes for a token. Those of
        its `images` that the engine wants are decoded. A broken one raises `InvalidRequestError`.
        """
        name = request.request_id
        pixels = PixelSender(images, self._write, lambda: name in self._queues)
        self._receivers[name] = receive
        try:
            with self._following(request, control) as events:
                while isinstance(event := await events.get(), messages.PixelsWanted):
                    try:
                        await pixels.send(event)
                    except BaseException:
                        self._write(messages.Abort(name))  # or it would wait for ever
                        raise
                return event
        finally:
            self._receivers.pop(name, None)

    async def encode(self, request: messages.Encode, control: JobControl) -> AsyncIterator[Event]:
        """`Encoded` events in the order of the inputs, and last `Finished` or `Failed`."""
        with self._following(request, control) as events:
            while not isinstance(event := await events.get(), LAST_EVENTS):
                yield event
        yield event

    async def run(self) -> None:
        has_warned = False
        while True:
            try:
                await self._listen()
            except OtherVersionError:
                if not has_warned:
                    _log.error("a replica runs another release: install this one there, and restart Ray")
                has_warned = True
            except OSError:
                has_warned = False
            await asyncio.sleep(_RECONNECT_SECONDS)

    @contextmanager
    def _following(self, request: _Request, control: JobControl) -> Iterator[asyncio.Queue[Event]]:
        if control.is_aborted:
            events = asyncio.Queue[Event]()
            events.put_nowait(messages.Finished(request.request_id, 0, 0, 0, aborted=True))
        else:
            events = self._open(request)
        self._own_requests += 1
        try:
            with control.watched_by(partial(self._pass_on, request, control)):
                yield events
        finally:
            self._own_requests -= 1

    def _note(self, occupancy: Occupancy) -> None:
        self.occupancy, self._others_requests = occupancy, max(0, occupancy.requests - self._own_requests)
        if occupancy.load:
            self._prompts.sample(occupancy.load.prompt_tokens)
            self._outputs.sample(occupancy.load.output_tokens)
        self._on_change()

    def _open(self, command: _Opening) -> asyncio.Queue[Event]:
        """Sends the command, and returns the queue on which its events will arrive."""
        events: asyncio.Queue[Event] = asyncio.Queue()
        self._queues[command.request_id] = events
        if self._writer is None:
            self._dispatch(Lost(command.request_id))
        self._write(command)
        return events

    def _pass_on(self, request: _Request, control: JobControl) -> None:
        if request.request_id not in self._queues:
            return
        if control.is_aborted:
            self._write(messages.Abort(request.request_id))
        elif isinstance(request, messages.Generate) and request.allowance and not request.allowance.final:
            self._write(messages.Allow(request.request_id, control.allowance))

    def _write(self, command: messages.Command) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(command))

    async def _listen(self) -> None:
        """Raises `OSError` when the engine hangs up, or is silent for too long."""
        reader, writer = await self._connect()
        frames, loop = FrameReader(), asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as deadline:
                while True:
                    due = loop.time() + self.info.longest_step_seconds + messages.REPEAT_SECONDS
                    if not due <= (deadline.when() or 0) <= due + _SLACK_SECONDS:
                        deadline.reschedule(due + _SLACK_SECONDS)
                    if not (data := await reader.read(READ_SIZE)):
                        raise ConnectionResetError
                    for payload in frames.feed(data):
                        if not self._writer:
                            self._begin(writer, msgspec.msgpack.decode(payload, type=ModelInfo))
                        elif isinstance(received := _frames.decode(payload), Occupancy):
                            self._note(received)
                        else:
                            for event in received:
                                self._dispatch(event)
        finally:
            writer.close()
            if self._writer:
                self._end()

    def _begin(self, writer: asyncio.StreamWriter, info: ModelInfo) -> None:
        self.info, self._writer = info, writer
        self.purge(self._epochs)  # those that it missed while it was not running
        self._write(messages.Subscribe())
        self._note(Occupancy.when_empty(info))

    def _end(self) -> None:
        self._writer = None
        self._on_change()
        for request_id in list(self._queues):
            self._dispatch(Lost(request_id))

    def _dispatch(self, event: Event) -> None:
        if isinstance(event, _PROGRESS):
            if receive := self._receivers.get(event.request_id):
                try:
                    receive(event)
                except Exception as error:  # noqa: BLE001  (the link's other requests go on)
                    self._fail(event.request_id, error)
            return
        self._queues[event.request_id].put_nowait(event)
        if isinstance(event, LAST_EVENTS):
            del self._queues[event.request_id]

    def _fail(self, name: str, error: Exception) -> None:
        _log.error("executing a request failed", id=name, exc_info=error)
        del self._receivers[name]
        self._write(messages.Abort(name))
        self._queues[name].put_nowait(Failed(name, "The request could not be carried out."))
