import asyncio
import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import Self

import msgspec

from billing.metering.schemas import Speculation
from billing.tokens import Tokens
from engine import messages
from engine.messages import LAST_EVENTS, Allowance, Event, Failed, ModelInfo, Occupancy, TierTokens
from engine.process.framing import HEADER_SIZE, frame
from engine.sampling.params import SamplingParams
from engine.text.tokenizer import Tokenizer
from gateway.backends.interface import Conversation, Job, Listener, Prompt, Rendered, Work
from gateway.backends.output import Output
from gateway.backends.tokenizing import count_tokens, naming_the_field_of, tokenize
from gateway.errors import ApiError, invalid, model_failed

_RECONNECT_SECONDS = 0.1
_INSPECT_SECONDS = 0.5
_ENGINE_GONE = "The model's engine stopped."

_events: msgspec.msgpack.Decoder[list[Event]] = msgspec.msgpack.Decoder(list[Event])

_Opening = messages.Generate | messages.Probe | messages.Inspect


class _Generation:
    def __init__(
        self, job: Job, send: Callable[[messages.Allow | messages.Abort], None], listener: Listener
    ) -> None:
        self._id = job.id
        self._prompt_tokens = job.rendered.tokens
        self._send = send
        self._listener = listener
        self._produced: Counter[int] = Counter()
        new_reader = job.rendered.new_reader
        self._readers = [new_reader() if new_reader else None for _ in range(job.sampling.n)]

    def allow(self, allowance: Allowance) -> None:
        self._send(messages.Allow(self._id, allowance))

    def abort(self) -> None:
        self._send(messages.Abort(self._id))

    def receive(self, event: Event) -> None:
        match event:
            case messages.Delta():
                self._produced[event.choice] += len(event.token_ids)
                output = Output.read(event, self._readers[event.choice])
                self._listener.produced(output, self._produced[event.choice])
            case messages.Started():
                self._listener.started(Tokens(self._prompt_tokens - event.reused_tokens, event.reused_tokens))
            case messages.Finished():
                tokens = Tokens(event.computed_prompt_tokens, event.reused_tokens, output=event.output_tokens)
                speculation = Speculation(event.drafted_tokens, event.accepted_tokens)
                self._listener.ended(Work(tokens, event.aborted, speculation=speculation))
            case messages.Refused():
                message = "The model is too busy to begin this request in time. It costs nothing."
                retry = {"retry-after": str(math.ceil(event.late_seconds))}
                self._listener.ended(ApiError(503, "overloaded", message, headers=retry))
            case Failed():
                self._listener.ended(model_failed(event.message))


class EmbeddedBackend:
    """A worker's connection to the engine process on its own machine."""

    def __init__(self, socket_path: Path, tokenizer: Tokenizer, info: ModelInfo) -> None:
        self.info = info
        self.occupancy = Occupancy("", TierTokens(0, 0, 0), has_room=True)
        self._tokenizer = tokenizer
        self._epochs: dict[str, int] = {}
        self._socket_path = socket_path
        self._writer: asyncio.StreamWriter | None = None
        self._receivers: dict[str, Callable[[Event], None]] = {}
        self._questions = count()

    @property
    def keeper(self) -> Self:
        return self

    @property
    def is_ready(self) -> bool:
        return self._writer is not None

    @property
    def max_model_len(self) -> int:
        return self.info.max_model_len

    def check_available(self) -> None:
        if not self.is_ready:
            raise ApiError(503, "model_unavailable", "The model's engine is not running; try again shortly.")

    async def render(self, prompts: list[Prompt], sampling: SamplingParams) -> list[Rendered]:
        return await asyncio.to_thread(lambda: [self._render(prompt, sampling) for prompt in prompts])

    async def count_tokens(self, prompt: Conversation) -> int:
        return await asyncio.to_thread(count_tokens, prompt, self._tokenizer, self.max_model_len)

    async def cached_tokens(self, rendered: Rendered, salt: bytes) -> int:
        answer = await self._ask(lambda name: messages.Probe(name, rendered.token_ids, salt))
        return answer.tokens if isinstance(answer, messages.Cached) else 0

    def purge(self, epochs: Mapping[str, int]) -> None:
        self._epochs |= epochs
        self._write(messages.Purge(dict(epochs)))

    def generate(self, job: Job, listener: Listener) -> _Generation:
        generation = _Generation(job, self._send, listener)
        request = messages.Generate(
            job.id,
            job.rendered.token_ids,
            job.sampling,
            job.salt,
            job.allowance,
            job.retention,
            job.grammar,
            job.standing,
        )
        self._open(request, generation.receive)
        return generation

    async def run(self) -> None:
        while True:
            with suppress(OSError, asyncio.IncompleteReadError):
                await self._listen()
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _render(self, prompt: Prompt, sampling: SamplingParams) -> Rendered:
        with naming_the_field_of(prompt):
            rendered = tokenize(prompt, self._tokenizer, self.max_model_len)
            self.info.check(rendered.token_ids, sampling)
        for name in ("ignore_eos", "min_tokens", "stop_token_ids") if rendered.grammars else ():
            if getattr(sampling, name):
                raise invalid(name, f"'{name}' cannot go with tools or a JSON format, which end the reply.")
        return rendered

    async def _keep_inspecting(self) -> None:
        while isinstance(answer := await self._ask(messages.Inspect), Occupancy):
            self.occupancy = answer
            await asyncio.sleep(_INSPECT_SECONDS)

    async def _ask(self, question: Callable[[str], _Opening]) -> Event:
        answers: asyncio.Queue[Event] = asyncio.Queue()
        # The engine answers before it reads on, so other workers may use the same id.
        self._open(question(f"question/{next(self._questions)}"), answers.put_nowait)
        return await answers.get()

    def _open(self, command: _Opening, receive: Callable[[Event], None]) -> None:
        if self._writer is None:
            asyncio.get_running_loop().call_soon(receive, Failed(command.request_id, _ENGINE_GONE))
        else:
            self._receivers[command.request_id] = receive
            self._send(command)

    def _send(self, command: _Opening | messages.Allow | messages.Abort) -> None:
        if command.request_id in self._receivers:
            self._write(command)

    def _write(self, command: messages.Command) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(command))

    async def _listen(self) -> None:
        reader, writer = await asyncio.open_unix_connection(self._socket_path)
        with closing(writer):
            self.info = msgspec.msgpack.decode(await _read_payload(reader), type=ModelInfo)
            self._writer = writer
            self.purge(self._epochs)  # those that it missed while it was not running
            inspecting = asyncio.create_task(self._keep_inspecting())
            try:
                while True:
                    for event in _events.decode(await _read_payload(reader)):
                        self._dispatch(event)
            finally:
                inspecting.cancel()
                self._writer = None
                for request_id in list(self._receivers):
                    self._dispatch(Failed(request_id, _ENGINE_GONE))

    def _dispatch(self, event: Event) -> None:
        receive = self._receivers[event.request_id]
        if isinstance(event, LAST_EVENTS):
            del self._receivers[event.request_id]
        receive(event)


async def _read_payload(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(HEADER_SIZE)))
