import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import cast

import msgspec

from billing.tokens import Tokens
from engine import messages
from engine.messages import LAST_EVENTS, Allowance, Command, Event, Failed, ModelInfo
from engine.process.framing import HEADER_SIZE, frame
from engine.sampling.params import SamplingParams
from engine.text.tokenizer import Tokenizer
from gateway.backends.interface import Job, Listener, Prompt, Rendered, Work
from gateway.backends.tokenizing import naming_the_field_of, tokenize
from gateway.errors import ApiError, model_failed

_RECONNECT_SECONDS = 0.1
_ENGINE_GONE = "The model's engine stopped."

_events: msgspec.msgpack.Decoder[list[Event]] = msgspec.msgpack.Decoder(list[Event])


class _Generation:
    def __init__(
        self, job_id: str, prompt_tokens: int, send: Callable[[Command], None], listener: Listener
    ) -> None:
        self._id = job_id
        self._prompt_tokens = prompt_tokens
        self._send = send
        self._listener = listener
        self._produced: Counter[int] = Counter()

    def allow(self, allowance: Allowance) -> None:
        self._send(messages.Allow(self._id, allowance))

    def abort(self) -> None:
        self._send(messages.Abort(self._id))

    def receive(self, event: Event) -> None:
        match event:
            case messages.Delta():
                self._produced[event.choice] += len(event.token_ids)
                self._listener.produced(event, self._produced[event.choice])
            case messages.Started():
                self._listener.started(self._prompt_tokens - event.reused_tokens)
            case messages.Finished():
                tokens = Tokens(event.computed_prompt_tokens, event.reused_tokens, output=event.output_tokens)
                self._listener.ended(Work(tokens, event.aborted))
            case Failed():
                self._listener.ended(model_failed(event.message))


class EmbeddedBackend:
    """A worker's connection to the engine process on its own machine."""

    def __init__(self, socket_path: Path, tokenizer: Tokenizer, info: ModelInfo) -> None:
        self._tokenizer = tokenizer
        self._info = info
        self._socket_path = socket_path
        self._writer: asyncio.StreamWriter | None = None
        self._receivers: dict[str, Callable[[Event], None]] = {}
        self._probes = count()

    @property
    def is_ready(self) -> bool:
        return self._writer is not None

    @property
    def max_model_len(self) -> int:
        return self._info.max_model_len

    def check_available(self) -> None:
        if not self.is_ready:
            raise ApiError(503, "model_unavailable", "The model's engine is not running; try again shortly.")

    async def render(self, prompts: list[Prompt], sampling: SamplingParams) -> list[Rendered]:
        return await asyncio.to_thread(lambda: [self._render(prompt, sampling) for prompt in prompts])

    async def cached_tokens(self, rendered: Rendered, salt: bytes) -> int:
        answers: asyncio.Queue[Event] = asyncio.Queue()
        # The engine answers a probe before it reads on, so other workers may use the same id.
        self._open(
            messages.Probe(f"probe/{next(self._probes)}", _token_ids(rendered), salt), answers.put_nowait
        )
        answer = await answers.get()
        return answer.tokens if isinstance(answer, messages.Cached) else 0

    def generate(self, job: Job, listener: Listener) -> _Generation:
        generation = _Generation(job.id, job.rendered.tokens, self._send, listener)
        request = messages.Generate(job.id, _token_ids(job.rendered), job.sampling, job.salt, job.allowance)
        self._open(request, generation.receive)
        return generation

    async def run(self) -> None:
        while True:
            with suppress(OSError, asyncio.IncompleteReadError):
                await self._listen()
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _render(self, prompt: Prompt, sampling: SamplingParams) -> Rendered:
        with naming_the_field_of(prompt):
            token_ids = tokenize(prompt, self._tokenizer, self.max_model_len)
            self._info.check(token_ids, sampling)
        return Rendered(token_ids, len(token_ids))

    def _open(self, command: Command, receive: Callable[[Event], None]) -> None:
        if self._writer is None:
            asyncio.get_running_loop().call_soon(receive, Failed(command.request_id, _ENGINE_GONE))
        else:
            self._receivers[command.request_id] = receive
            self._send(command)

    def _send(self, command: Command) -> None:
        if self._writer and not self._writer.is_closing() and command.request_id in self._receivers:
            self._writer.write(frame(command))

    async def _listen(self) -> None:
        reader, writer = await asyncio.open_unix_connection(self._socket_path)
        with closing(writer):
            self._info = msgspec.msgpack.decode(await _read_payload(reader), type=ModelInfo)
            self._writer = writer
            try:
                while True:
                    for event in _events.decode(await _read_payload(reader)):
                        self._dispatch(event)
            finally:
                self._writer = None
                for request_id in list(self._receivers):
                    self._dispatch(Failed(request_id, _ENGINE_GONE))

    def _dispatch(self, event: Event) -> None:
        receive = self._receivers[event.request_id]
        if isinstance(event, LAST_EVENTS):
            del self._receivers[event.request_id]
        receive(event)


def _token_ids(rendered: Rendered) -> list[int]:
    return cast(list[int], rendered.prompt)  # as `render` made it


async def _read_payload(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(HEADER_SIZE)))
