import asyncio
from contextlib import suppress
from functools import partial

import aiohttp
import msgspec

from billing.outage import Outage
from engine.sampling.params import SamplingParams
from engine.text.tokenizer import Tokenizer
from gateway.backends.interface import Job, Listener, Prompt, Rendered
from gateway.backends.tokenizing import naming_the_field_of, tokenize
from gateway.backends.upstream import wire
from gateway.backends.upstream.call import UpstreamCall, cause_of
from gateway.backends.upstream.config import UpstreamConfig
from gateway.backends.upstream.counting import bound_without_tokenizer
from gateway.errors import ApiError

_CALL_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)
_PROBE_SECONDS = 2.0
_KEEP_ALIVE_SECONDS = 4.0  # vLLM and SGLang close an idle connection after 5
_LONGEST_PROMPT = 2_000_000  # tokens, if the upstream does not say


class UpstreamBackend:
    def __init__(self, name: str, config: UpstreamConfig, tokenizer: Tokenizer | None) -> None:
        self.is_ready = False
        self.max_model_len: int | None = None
        self._name = name
        self._config = config
        self._tokenizer = tokenizer
        self._session: aiohttp.ClientSession | None = None
        self._calls: set[UpstreamCall] = set()

    def check_available(self) -> None:
        # A failed probe refuses nobody: a busy upstream may be slow to list its models, and still serve.
        if self._session is None:
            raise ApiError(503, "model_unavailable", "The server is stopping.")

    async def render(self, prompts: list[Prompt], sampling: SamplingParams) -> list[Rendered]:
        if self._tokenizer is None:
            return [bound_without_tokenizer(prompt) for prompt in prompts]
        return await asyncio.to_thread(self._count, prompts, self._tokenizer)

    async def cached_tokens(self, rendered: Rendered, salt: bytes) -> None:
        return None

    def generate(self, job: Job, listener: Listener) -> UpstreamCall:
        call = UpstreamCall(self._name, partial(self._post, job), job, listener)
        self._calls.add(call)
        call.task.add_done_callback(lambda _: self._calls.discard(call))
        return call

    async def run(self) -> None:
        key = self._config.api_key
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            headers={"content-type": "application/json"}
            | ({"authorization": f"Bearer {key}"} if key else {}),
            skip_auto_headers=["accept-encoding"],
            cookie_jar=aiohttp.DummyCookieJar(),  # or tenants would share cookies
            timeout=_CALL_TIMEOUT,
        ) as self._session:
            try:
                await self._keep_probing(self._session)
            finally:
                self._session, self.is_ready = None, False
                for call in self._calls:
                    call.fail()

    def _count(self, prompts: list[Prompt], tokenizer: Tokenizer) -> list[Rendered]:
        rendered = []
        for prompt in prompts:
            with naming_the_field_of(prompt):
                token_ids = tokenize(prompt, tokenizer, self.max_model_len or _LONGEST_PROMPT)
            rendered.append(Rendered(prompt, len(token_ids)))
        return rendered

    async def _post(self, job: Job) -> aiohttp.ClientResponse:
        self.check_available()
        assert self._session
        path, body = wire.request_for(job, self._config.model)
        # No redirects: the key and the prompt go only where the operator said.
        return await self._session.post(
            self._config.url + path, data=body, headers=job.trace_headers, allow_redirects=False
        )

    async def _keep_probing(self, session: aiohttp.ClientSession) -> None:
        outage = Outage(f"the upstream {self._name}")
        while True:
            try:
                problem = await self._probe(session)
            except (aiohttp.ClientError, TimeoutError) as error:
                problem = cause_of(error)
            self.is_ready = problem is None
            if problem:
                outage.begin(problem)
            else:
                outage.end()
            await asyncio.sleep(_PROBE_SECONDS)

    async def _probe(self, session: aiohttp.ClientSession) -> str | None:
        """What is wrong, if anything. A server need not list its models."""
        url = f"{self._config.url}/models"
        async with session.get(url, timeout=_PROBE_TIMEOUT, allow_redirects=False) as response:
            if response.status in (401, 403):
                return f"it answered with status {response.status}; check its api_key"
            if response.status >= 500 and response.status != 501:
                return f"it answered with status {response.status}"
            with suppress(msgspec.DecodeError, UnicodeError):
                models = msgspec.json.decode(await response.read(), type=wire.Models).data
                self.max_model_len = {one.id: one.max_model_len for one in models}.get(self._config.model)
        return None
