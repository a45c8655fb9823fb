import asyncio
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import msgspec
import structlog

from billing.outage import Outage
from engine.sampling.params import SamplingParams
from engine.text.tokenizer import Tokenizer
from gateway.backends.interface import Conversation, Job, Listener, Prompt, Rendered
from gateway.backends.tokenizing import count_tokens, naming_the_field_of, tokenize
from gateway.backends.upstream import wire
from gateway.backends.upstream.call import UpstreamCall
from gateway.backends.upstream.client import Client, ExchangeError
from gateway.backends.upstream.config import UpstreamConfig
from gateway.backends.upstream.counting import bound_without_tokenizer, likely_tokens, max_tokens_for
from gateway.backends.upstream.request import request_for
from gateway.errors import ApiError, model_failed

_PROBE_SECONDS = 2.0
_PROBE_PATIENCE_SECONDS = 10
_LONGEST_PROMPT = 2_000_000  # tokens, if the upstream does not say

_log = structlog.get_logger()


class UpstreamBackend:
    keeper = None  # nothing can make it keep a prefix

    def __init__(self, name: str, config: UpstreamConfig, tokenizer: Tokenizer | None) -> None:
        self.is_ready = False
        self.max_model_len: int | None = None
        self._name = name
        self._config = config
        self._tokenizer = tokenizer
        authorization = {"authorization": f"Bearer {config.api_key}"} if config.api_key else {}
        self._client = Client(config.url, {"content-type": "application/json"} | authorization)
        self._calls: set[UpstreamCall] = set()
        self._listed: set[str] = set()
        self._has_stopped = False

    def check_available(self) -> None:
        # A failed probe refuses nobody: a busy upstream may be slow to list its models, and still serve.
        if self._has_stopped:
            raise ApiError(503, "model_unavailable", "The server is stopping.")

    async def render(self, prompts: list[Prompt], sampling: SamplingParams) -> list[Rendered]:
        if (tokenizer := self._tokenizer) is None:
            return [bound_without_tokenizer(prompt) for prompt in prompts]
        return await asyncio.to_thread(lambda: [self._count(prompt, tokenizer) for prompt in prompts])

    async def count_tokens(self, prompt: Conversation) -> int:
        if not (self._tokenizer and self._tokenizer.has_chat_template):
            return likely_tokens(prompt)
        return await asyncio.to_thread(
            count_tokens, _as_shown(prompt), self._tokenizer, self.max_model_len or 0
        )

    async def cached_tokens(self, rendered: Rendered, salt: bytes) -> None:
        return None

    def generate(self, job: Job, listener: Listener) -> UpstreamCall:
        max_tokens = max_tokens_for(job, self.max_model_len)
        path, body = request_for(job, self._config.model, max_tokens)
        send = partial(self._client.request, "POST", path, job.trace_headers, body)
        call = UpstreamCall(self._name, job, max_tokens, listener, send, self._calls.discard)
        self._calls.add(call)
        return call

    async def run(self) -> None:
        outage, self._has_stopped = Outage(f"the upstream {self._name}"), False
        try:
            while True:
                try:
                    await self._probe()
                    outage.end()
                except ExchangeError as error:
                    outage.begin(error)
                self.is_ready = not outage
                self._client.drop_stale()
                await asyncio.sleep(_PROBE_SECONDS)
        finally:
            self._has_stopped, self.is_ready = True, False
            for call in list(self._calls):
                call.end(model_failed("The server is stopping."))
            self._client.close()

    def _count(self, prompt: Prompt, tokenizer: Tokenizer) -> Rendered:
        if isinstance(prompt, Conversation) and not tokenizer.has_chat_template:
            return bound_without_tokenizer(prompt)
        with naming_the_field_of(prompt):
            shown = _as_shown(prompt) if isinstance(prompt, Conversation) else prompt
            return Rendered(prompt, tokenize(shown, tokenizer, self.max_model_len or _LONGEST_PROMPT).tokens)

    async def _probe(self) -> None:
        """A server need not list its models, but it must answer, and take our key."""
        answer = _WholeAnswer()
        with closing(self._client.request("GET", "/models", {}, b"", answer)):
            await asyncio.wait([answer.ended], timeout=_PROBE_PATIENCE_SECONDS)
        if error := answer.ended.result() if answer.ended.done() else ExchangeError("it does not answer"):
            raise error
        if answer.status in (401, 403):
            raise ExchangeError(f"it answered with status {answer.status}; check its api_key")
        if answer.status >= 500 and answer.status != 501:
            raise ExchangeError(f"it answered with status {answer.status}")
        with suppress(msgspec.DecodeError, UnicodeError):
            self._note_models(msgspec.json.decode(answer.body, type=wire.Models).data)

    def _note_models(self, models: list[wire.Model]) -> None:
        lengths = {model.id: model.max_model_len for model in models}
        self.max_model_len = lengths.get(self._config.model)
        # Only a warning, since some servers answer to any name.
        if lengths and self._config.model not in lengths and lengths.keys() != self._listed:
            _log.warning(
                "the upstream does not list its model; set `model` in saltgate.toml to one that it lists",
                upstream=self._name,
                model=self._config.model,
                listed=list(lengths)[:20],
            )
        self._listed = set(lengths)


def _as_shown(chat: Conversation) -> Conversation:
    """An upstream enforces a schema without putting it in the prompt."""
    return replace(chat, answer=None) if chat.answer else chat


class _WholeAnswer:
    def __init__(self) -> None:
        self.status = 0
        self.body = bytearray()
        self.ended: asyncio.Future[ExchangeError | None] = asyncio.get_running_loop().create_future()

    def on_head(self, status: int, content_type: bytes) -> None:
        self.status = status

    def on_data(self, data: bytes) -> None:
        self.body += data

    def on_end(self, error: ExchangeError | None) -> None:
        self.ended.set_result(error)
