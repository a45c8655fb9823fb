"""A server with OpenAI's API as a backend."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from functools import partial
from io import BytesIO

import aiohttp
import structlog
from msgspec.structs import replace

from saltgate.billing.core.outage import Outage
from saltgate.engine.sampling_params import SamplingParams
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.interface import BackendUsage, Job, JobEvent, Rendered
from saltgate.gateway.backends.tokenizing import count_tokens, naming_the_field_of, tokenize
from saltgate.gateway.backends.upstream import wire
from saltgate.gateway.backends.upstream.call import EXCHANGE_ERRORS, UpstreamCall
from saltgate.gateway.backends.upstream.config import UpstreamConfig
from saltgate.gateway.backends.upstream.counting import bound_without_tokenizer, max_tokens_for
from saltgate.gateway.backends.upstream.request import request_for
from saltgate.gateway.backends.upstream.wire import UpstreamError
from saltgate.gateway.errors import ApiError, model_failed
from saltgate.gateway.fairness import requester
from saltgate.gateway.prompts import Conversation, Prompt
from saltgate.gateway.sse import EventTooLongError

_CONNECT_SECONDS = 10
_MOST_HEADER_BYTES = 64 * 1024
_SENT_AT_ONCE_BYTES = 64 * 1024
_IDLE_SECONDS = 4  # vLLM and SGLang close an idle connection after 5
_PROBE_SECONDS = 2.0
_PROBE_PATIENCE_SECONDS = 10
_LONGEST_PROMPT = 2_000_000  # tokens, if the upstream does not say

_log = structlog.get_logger()


class UpstreamBackend:
    retention = None  # nothing can make it keep a prefix

    def __init__(self, name: str, config: UpstreamConfig, tokenizer: Tokenizer | None) -> None:
        self.is_ready = False
        self.offer = config.offer
        self.max_model_len: int | None = None
        self._name = name
        self._config = config
        self._tokenizer = tokenizer
        self._session: aiohttp.ClientSession | None = None  # while it runs
        self._listed: set[str] = set()

    def check_available(self) -> None:
        # A failed probe refuses nobody: a busy upstream may be slow to list its models, and still serve.
        if self._session is None:
            raise ApiError(503, "model_unavailable", "The server is stopping.")

    async def render(self, prompts: list[Prompt], sampling: SamplingParams) -> list[Rendered]:
        if (tokenizer := self._tokenizer) is None:
            return [bound_without_tokenizer(prompt) for prompt in prompts]
        return await requester.current().in_thread(lambda: [self._count(one, tokenizer) for one in prompts])

    async def count_tokens(self, prompt: Conversation) -> int:
        if not (self._tokenizer and self._tokenizer.has_chat_template):
            return bound_without_tokenizer(prompt).likely_tokens
        return await requester.current().in_thread(
            partial(count_tokens, _as_shown(prompt), self._tokenizer, self.max_model_len or 0)
        )

    async def cached_tokens(self, rendered: Rendered, salt: bytes) -> int:
        return 0

    async def execute(self, job: Job) -> AsyncIterator[JobEvent]:
        max_tokens = max_tokens_for(job, self.max_model_len)
        path, body = request_for(job, self._config.model, max_tokens)
        try:
            async for event in UpstreamCall(job, max_tokens).events(
                partial(self._request, "POST", path, job.trace_headers, body)
            ):
                if isinstance(event, BackendUsage) and event.aborted and self._session is None:
                    raise UpstreamError("the server is stopping")
                yield event
        except EXCHANGE_ERRORS as error:
            if self._session is None:
                raise model_failed("The server is stopping.") from None
            _log.error("upstream failed", model=self._name, cause=_cause_of(error))
            raise ApiError(502, "upstream_failed", "The model failed. This request costs nothing.") from None

    async def run(self) -> None:
        outage = Outage(f"the upstream {self._name}")
        async with self._new_session() as self._session:
            try:
                while True:
                    try:
                        await self._probe()
                        outage.end()
                    except EXCHANGE_ERRORS as error:
                        outage.begin(_cause_of(error))
                    self.is_ready = not outage
                    await asyncio.sleep(_PROBE_SECONDS)
            finally:
                self._session, self.is_ready = None, False

    def _new_session(self) -> aiohttp.ClientSession:
        """A session that keeps no cookies and asks for no compression, which holds events back."""
        key = self._config.api_key
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            headers={"content-type": "application/json"}
            | ({"authorization": f"Bearer {key}"} if key else {}),
            skip_auto_headers=["accept-encoding"],
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            max_field_size=_MOST_HEADER_BYTES,
        )

    def _request(
        self, method: str, path: str, headers: dict[str, str], body: bytes
    ) -> Awaitable[aiohttp.ClientResponse]:
        """Sends a request and follows no redirect, so that keys and prompts go nowhere else."""
        if self._session is None:
            raise UpstreamError("the server is stopping")
        # A long body goes in pieces, so that an abort stops it.
        url, data = (
            self._config.url + path,
            BytesIO(body) if len(body) > _SENT_AT_ONCE_BYTES else body or None,
        )
        return self._session.request(method, url, headers=headers, data=data, allow_redirects=False)

    def _count(self, prompt: Prompt, tokenizer: Tokenizer) -> Rendered:
        if isinstance(prompt, Conversation) and not tokenizer.has_chat_template:
            return bound_without_tokenizer(prompt)
        with naming_the_field_of(prompt):
            shown = _as_shown(prompt) if isinstance(prompt, Conversation) else prompt
            return Rendered(prompt, tokenize(shown, tokenizer, self.max_model_len or _LONGEST_PROMPT).tokens)

    async def _probe(self) -> None:
        """A server need not list its models, but it must answer, and take our key."""
        async with asyncio.timeout(_PROBE_PATIENCE_SECONDS):
            body = await (answer := await self._request("GET", "/models", {}, b"")).read()
        if answer.status in (401, 403):
            raise UpstreamError(f"it answered with status {answer.status}; check its api_key")
        if answer.status >= 500 and answer.status != 501:
            raise UpstreamError(f"it answered with status {answer.status}")
        if (models := wire.read_models(body)) is not None:
            self._note_models(models)

    def _note_models(self, models: list[wire.ListedModel]) -> None:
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


def _cause_of(error: Exception) -> str:
    """Words that are safe to log. aiohttp's own may quote the answer, and so the prompt."""
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect: {error.os_error}"
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, UpstreamError | EventTooLongError):
        return str(error)
    return f"its answer broke off or is not HTTP ({type(error).__name__})"
