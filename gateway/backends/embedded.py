import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from engine.messages import Abort, Event, Failed, Finished, Generate, ModelInfo
from engine.process.framing import HEADER_SIZE, frame
from engine.text.tokenizer import Tokenizer

Listener = Callable[[Event], None]

_RECONNECT_SECONDS = 0.1
_ENGINE_GONE = "The model's engine stopped."

_events: msgspec.msgpack.Decoder[list[Event]] = msgspec.msgpack.Decoder(list[Event])


class EmbeddedBackend:
    """A worker's connection to the engine process on its own machine."""

    def __init__(self, socket_path: Path, tokenizer: Tokenizer, info: ModelInfo) -> None:
        self.tokenizer = tokenizer
        self.info = info
        self._socket_path = socket_path
        self._writer: asyncio.StreamWriter | None = None
        self._listeners: dict[str, Listener] = {}

    @property
    def is_connected(self) -> bool:
        return self._writer is not None

    def generate(self, request: Generate, listener: Listener) -> None:
        """`listener` gets the request's events. The last is always `Finished` or `Failed`."""
        if self._writer is None:
            listener(Failed(request.request_id, _ENGINE_GONE))
        else:
            self._listeners[request.request_id] = listener
            self._writer.write(frame(request))

    def abort(self, request_id: str) -> None:
        if self._writer and request_id in self._listeners:
            self._writer.write(frame(Abort(request_id)))

    async def stay_connected(self) -> None:
        while True:
            with suppress(OSError, asyncio.IncompleteReadError):
                await self._listen()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _listen(self) -> None:
        reader, writer = await asyncio.open_unix_connection(self._socket_path)
        with closing(writer):
            self.info = msgspec.msgpack.decode(await _read_payload(reader), type=ModelInfo)
            self._writer = writer
            try:
                while True:
                    for event in _events.decode(await _read_payload(reader)):
                        self._dispatch(event)
            finally:
                self._writer = None
                for request_id in list(self._listeners):
                    self._dispatch(Failed(request_id, _ENGINE_GONE))

    def _dispatch(self, event: Event) -> None:
        listener = self._listeners[event.request_id]
        if isinstance(event, Finished | Failed):
            del self._listeners[event.request_id]
        listener(event)


async def _read_payload(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(HEADER_SIZE)))
