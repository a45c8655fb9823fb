import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from itertools import count

import msgspec

from engine import messages
from engine.messages import LAST_EVENTS, Event, Failed, ModelInfo, Occupancy, TierTokens
from engine.process.framing import HEADER_SIZE, frame

_RECONNECT_SECONDS = 0.1
_INSPECT_SECONDS = 0.5

_events: msgspec.msgpack.Decoder[list[Event]] = msgspec.msgpack.Decoder(list[Event])

_Opening = messages.Generate | messages.Probe | messages.Inspect
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Lost(Failed, frozen=True):
    """The last event of whatever an engine had when the connection to it ended."""

    message: str = "The model's engine stopped."


class EngineLink:
    """A worker's connection to one engine, made again whenever it ends.

    It gives up on an engine that answers nothing for `patience` seconds.
    """

    def __init__(
        self, connect: Callable[[], Awaitable[Streams]], info: ModelInfo, patience: float | None = None
    ) -> None:
        self.info = info
        self.occupancy = Occupancy("", TierTokens(0, 0, 0), has_room=True)
        self._connect = connect
        self._patience = patience
        self._epochs: dict[str, int] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._receivers: dict[str, Callable[[Event], None]] = {}
        self._questions = count()
        self._own_requests = self._others_requests = 0

    @property
    def is_ready(self) -> bool:
        return self._writer is not None

    @property
    def requests(self) -> int:
        """This worker's now, and all others' a moment ago."""
        return self._own_requests + self._others_requests

    async def cached_tokens(self, prompt: list[int], salt: bytes) -> int:
        answer = await self._ask(lambda name: messages.Probe(name, prompt, salt))
        return answer.tokens if isinstance(answer, messages.Cached) else 0

    def purge(self, epochs: Mapping[str, int]) -> None:
        self._epochs |= epochs
        self._write(messages.Purge(dict(epochs)))

    def generate(self, request: messages.Generate, receive: Callable[[Event], None]) -> None:
        def counting(event: Event) -> None:
            self._own_requests -= isinstance(event, LAST_EVENTS)
            receive(event)

        self._own_requests += 1
        self._open(request, counting)

    def send(self, command: _Opening | messages.Allow | messages.Abort) -> None:
        """Unless its request has ended."""
        if command.request_id in self._receivers:
            self._write(command)

    async def run(self) -> None:
        while True:
            with suppress(OSError, asyncio.IncompleteReadError):
                await self._listen()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _keep_inspecting(self) -> None:
        while True:
            own = self._own_requests
            if not isinstance(answer := await self._ask(messages.Inspect), Occupancy):
                return
            self.occupancy, self._others_requests = answer, max(0, answer.requests - own)
            await asyncio.sleep(_INSPECT_SECONDS)

    async def _ask(self, question: Callable[[str], _Opening]) -> Event:
        answers: asyncio.Queue[Event] = asyncio.Queue()
        # The engine answers before it reads on, so other workers may use the same id.
        self._open(question(f"question/{next(self._questions)}"), answers.put_nowait)
        return await answers.get()

    def _open(self, command: _Opening, receive: Callable[[Event], None]) -> None:
        if self._writer is None:
            asyncio.get_running_loop().call_soon(receive, Lost(command.request_id))
        else:
            self._receivers[command.request_id] = receive
            self.send(command)

    def _write(self, command: messages.Command) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(command))

    async def _listen(self) -> None:
        reader, writer = await self._connect()
        with closing(writer):
            self.info = msgspec.msgpack.decode(await self._read_payload(reader), type=ModelInfo)
            self._writer = writer
            self.purge(self._epochs)  # those that it missed while it was not running
            inspecting = asyncio.create_task(self._keep_inspecting())
            try:
                while True:
                    for event in _events.decode(await self._read_payload(reader)):
                        self._dispatch(event)
            finally:
                inspecting.cancel()
                self._writer = None
                for request_id in list(self._receivers):
                    self._dispatch(Lost(request_id))

    def _dispatch(self, event: Event) -> None:
        receive = self._receivers[event.request_id]
        if isinstance(event, LAST_EVENTS):
            del self._receivers[event.request_id]
        receive(event)

    async def _read_payload(self, reader: asyncio.StreamReader) -> bytes:
        async with asyncio.timeout(self._patience):
            return await reader.readexactly(int.from_bytes(await reader.readexactly(HEADER_SIZE)))
