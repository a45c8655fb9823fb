"""A server with OpenAI's API as a backend."""

import re
import time
from collections.abc import Collection
from functools import partial
from urllib.parse import urlsplit

import structlog
from msgspec.structs import replace

from saltgate.billing.models.upstreams import UpstreamConfig
from saltgate.engine.errors import ContextLengthError
from saltgate.engine.messages import ModelKind
from saltgate.engine.pooling.tokenizer import InputTokenizer
from saltgate.engine.sampling_params import SamplingParams
from saltgate.engine.text.pending import Pending, all_of, ready
from saltgate.engine.text.segments import Memory
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.capabilities import SAMPLING_FIELDS, Capabilities
from saltgate.gateway.backends.interface import BackendUsage, Emit, Job, MemberError, Rendered
from saltgate.gateway.backends.showing import text_of
from saltgate.gateway.backends.tokenizing import begin_rendering, count_tokens, tokenized
from saltgate.gateway.backends.upstream.call import UpstreamCall
from saltgate.gateway.backends.upstream.client import EXCHANGE_ERRORS, UNREACHABLE, UpstreamClient, cause_of
from saltgate.gateway.backends.upstream.counting import bound_without_tokenizer, most_prompt_tokens
from saltgate.gateway.backends.upstream.encoder import UpstreamEncoder
from saltgate.gateway.backends.upstream.images import likely_tokens_for, most_tokens_for, with_readable_images
from saltgate.gateway.backends.upstream.isolation import check_raw_prompt, most_tag_tokens, own_usage
from saltgate.gateway.backends.upstream.monitor import UpstreamMonitor
from saltgate.gateway.backends.upstream.probe import Probe
from saltgate.gateway.backends.upstream.profile import ServerProfile
from saltgate.gateway.backends.upstream.refusals import RefusalError
from saltgate.gateway.backends.upstream.request import UpstreamRequest, check
from saltgate.gateway.backends.upstream.wire import UpstreamError, printable
from saltgate.gateway.encoding import EncoderInputs, check_kind
from saltgate.gateway.errors import ApiError, invalid, model_failed
from saltgate.gateway.fairness import requester
from saltgate.gateway.omissions import Omissions
from saltgate.gateway.prompts import Conversation, Prompt
from saltgate.gateway.telemetry import metrics

_LONGEST_PROMPT = 2_000_000  # tokens, if the upstream does not say
_TAKEN_BY_ALL = "temperature", "top_p", "stop", "max_tokens"

_log = structlog.get_logger()


class UpstreamBackend:
    retention = None  # nothing can make it keep a prefix

    def __init__(
        self, name: str, config: UpstreamConfig, tokenizer: Tokenizer | InputTokenizer | None
    ) -> None:
        self._name = name
        self._config = config
        self._tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else None
        self._client = UpstreamClient(config)
        self._monitor = UpstreamMonitor(name, config, self._client)
        of_inputs = tokenizer if isinstance(tokenizer, InputTokenizer) else None
        self.encoder = UpstreamEncoder(name, self._client, self._monitor, of_inputs)
        self._is_running = False
        # Its words may reach a tenant, who is not to learn which member served.
        own = (config.url, urlsplit(config.url).netloc, config.model)
        self._own_names = re.compile(rf"(?<![\w/.-])({'|'.join(map(re.escape, own))})(?![\w/-])")

    @property
    def kind(self) -> ModelKind | None:
        return self._monitor.model_kind

    @property
    def is_ready(self) -> bool:
        return self._is_running and self._monitor.is_up

    @property
    def is_starting(self) -> bool:
        return self._monitor.is_starting

    @property
    def problem(self) -> str:
        return self._monitor.problem or "the server is stopping"

    @property
    def max_model_len(self) -> int | None:
        return self._monitor.context

    @property
    def passed_fields(self) -> Collection[str]:
        return (self._config.pass_fields or ()) if self._encodes else self._monitor.profile.passed_fields

    @property
    def capabilities(self) -> Capabilities:
        """Features depend on its model and on how it was started, and it tells neither."""
        if self._encodes:
            return Capabilities.of_an_encoder()
        profile = self._monitor.profile
        taken = _TAKEN_BY_ALL if profile.kind.name == "other" else SAMPLING_FIELDS
        return Capabilities(
            frozenset(taken) - profile.lacks, profile.lacks, takes_images=profile.takes_images
        )

    @property
    def description(self) -> str:
        return f"an upstream: {self._monitor.description}"

    @property
    def takes_jobs(self) -> bool:
        # One that seems down refuses nobody: a busy upstream may be slow to list its models, and still serve.
        return self._is_running

    async def responds(self) -> bool:
        return await self._monitor.responds()

    async def answers(self) -> bool:
        if self._encodes:
            return await self.encoder.answers()
        return await Probe(self._client, self._monitor.profile, self.max_model_len).gets_an_answer()

    async def render(self, prompts: list[Prompt], sampling: SamplingParams, memory: Memory) -> list[Rendered]:
        profile = await self._monitor.best_profile()
        check_kind(self._name, self.kind, "generation")
        check(prompts[0], sampling, profile)
        if not isinstance(prompts[0], Conversation):
            if not all(prompts):  # llama.cpp answers it with the last request's usage
                raise invalid("prompt", "The prompt is empty.")
            check_raw_prompt(profile)
        if isinstance(prompts[0], Conversation) and prompts[0].images:
            rendered = [await self._render_with_images(prompts[0], profile, memory)]
        else:
            rendered = await self._render_texts(prompts, memory)
        if (
            profile.kind.truncates_prompts
            and (context := self.max_model_len)
            and rendered[0].likely_tokens > context
        ):
            message = f"This model's maximum context length is {context} tokens, and the prompt is longer."
            raise ContextLengthError(message, param="messages")
        if profile.isolation == "tag" and isinstance(prompts[0], Conversation):
            return [
                replace(one, tokens=one.tokens + most_tag_tokens(prompts[0].chat), estimate=one.likely_tokens)
                for one in rendered
            ]
        return rendered

    async def count_tokens(self, prompt: Conversation, memory: Memory) -> int:
        if prompt.images:
            probed = self._monitor.profile.image_tokens
            of_images = sum(likely_tokens_for(image, probed) for image in prompt.images)
            return of_images + await self.count_tokens(text_of(prompt), memory)
        if not (self._tokenizer and self._tokenizer.has_chat_template):
            return bound_without_tokenizer(prompt).likely_tokens
        return await count_tokens(_as_shown(prompt), self._tokenizer, self.max_model_len or 0, memory)

    async def cached_tokens(self, rendered: Rendered, salt: bytes) -> int:
        return 0

    async def execute(self, job: Job, emit: Emit) -> None:
        headers = {"x-request-id": job.id if job.number else job.request_id, **job.trace_headers}
        is_encoding = isinstance(job.rendered.prompt, EncoderInputs)
        await (self._encode if is_encoding else self._generate)(job, headers, emit)

    async def _encode(self, job: Job, headers: dict[str, str], emit: Emit) -> None:
        try:
            async for event in self.encoder.execute(job, headers):
                self._monitor.heard_at = time.monotonic()
                emit(self._within_bounds(event, job) if isinstance(event, BackendUsage) else event)
        except EXCHANGE_ERRORS as error:
            raise self._failure(error, job) from None

    async def _generate(self, job: Job, headers: dict[str, str], emit: Emit) -> None:
        profile = self._monitor.profile
        request = UpstreamRequest(job, profile, self.max_model_len)
        while True:
            call, body = UpstreamCall(job, request), request.body()
            try:
                async for event in call.events(partial(self._client.send, request.path, headers, body)):
                    self._monitor.heard_at = time.monotonic()
                    if not isinstance(event, BackendUsage):
                        emit(event)
                        continue
                    if call.impossible_output:
                        self._warn_of_count(job, "output", call.impossible_output, event.output_tokens)
                    emit(self._billable(self._within_bounds(event, job, len(body)), job, profile))
                return
            except EXCHANGE_ERRORS as error:
                if call.has_started or not (isinstance(error, RefusalError) and request.gives_way_to(error)):
                    raise self._failure(error, job, call) from None

    async def run(self) -> None:
        async with self._client:
            self._is_running = True
            try:
                await self._monitor.run()
            finally:
                self._is_running = False

    async def _render_texts(self, prompts: list[Prompt], memory: Memory) -> list[Rendered]:
        if (tokenizer := self._tokenizer) is None:
            return [bound_without_tokenizer(prompt) for prompt in prompts]
        return await tokenized(
            prompts, tokenizer, lambda: all_of([self._count(one, tokenizer, memory) for one in prompts])
        )

    async def _render_with_images(
        self, prompt: Conversation, profile: ServerProfile, memory: Memory
    ) -> Rendered:
        asker, omissions, probed = requester.current(), Omissions(), profile.image_tokens
        shown, converted_bytes = await asker.in_thread(
            partial(with_readable_images, prompt, profile.kind, omissions)
        )
        asker.hold_copies(converted_bytes)
        [text] = await self._render_texts([text_of(shown)], memory)
        return Rendered(
            shown,
            text.tokens + sum(most_tokens_for(image, probed) for image in shown.images),
            text.likely_tokens + sum(likely_tokens_for(image, probed) for image in shown.images),
            ignored=omissions.ignored,
        )

    @property
    def _encodes(self) -> bool:
        return self.kind not in (None, "generation")

    def _within_bounds(self, usage: BackendUsage, job: Job, sent_bytes: int = 0) -> BackendUsage:
        """The usage with no more prompt tokens than the request can have had."""
        most = most_prompt_tokens(job.rendered, sent_bytes)
        if (reported := usage.computed_tokens + usage.reused_tokens) <= most:
            return usage
        self._warn_of_count(job, "input", reported, most)
        reused = min(usage.reused_tokens, most)
        return replace(usage, computed_tokens=most - reused, reused_tokens=reused, estimated=True)

    def _warn_of_count(self, job: Job, of: str, reported: int, billed: int) -> None:
        model, member = self._name, self._config.name
        counts = {"of": of, "reported": reported, "billed": billed}
        _log.warning("impossible token count", id=job.request_id, model=model, member=member, **counts)
        metrics.count(metrics.impossible_counts, model, member)

    def _billable(self, usage: BackendUsage, job: Job, profile: ServerProfile) -> BackendUsage:
        if usage.aborted and not self._is_running:
            raise UpstreamError("the server is stopping")
        prompt_tokens = usage.computed_tokens + usage.reused_tokens
        if profile.kind.truncates_prompts and 0 < prompt_tokens < job.rendered.likely_tokens // 2:
            job.omissions.add(
                "messages", f"The model's server seems to have cut the prompt to {prompt_tokens} tokens."
            )
        if job.sampling.max_tokens == 0:  # vLLM counts a token that it does not show
            usage = replace(usage, output_tokens=max(usage.output_tokens - job.sampling.n, 0))
        return own_usage(usage, job, profile) if usage.reused_tokens else usage

    def _failure(self, error: Exception, job: Job, call: UpstreamCall | None = None) -> ApiError:
        """What the tenant is told. The operator's log gets the cause, unless the fault is the request's."""
        if not self._is_running:
            return model_failed("The server is stopping.")
        cause, said, told = cause_of(error), None, None
        if isinstance(error, UNREACHABLE):
            self._monitor.note_down(cause)
        if isinstance(error, RefusalError):
            if self._config.api_key:
                error.words = error.words.replace(self._config.api_key, "…")
            prompt = job.rendered.prompt
            texts = prompt.chat.texts() if isinstance(prompt, Conversation) else [str(prompt)]
            has_images = isinstance(prompt, Conversation) and bool(prompt.images)
            said = error.for_the_log([*texts, job.salt.hex()])
            error.words = self._own_names.sub(lambda _: self._name, error.words)
            told = None if call and call.has_output else error.for_the_tenant(had_images=has_images)
        if told is None or told.status != 400:
            member = self._config.name
            _log.error(
                "upstream failed", id=job.request_id, model=self._name, member=member, cause=cause, said=said
            )
        told = told or ApiError(502, "upstream_failed", "The model failed. This request costs nothing.")
        return MemberError(
            told, printable(f"{cause}: {said}") if said else cause, call.upstream_id if call else None
        )

    def _count(self, prompt: Prompt, tokenizer: Tokenizer, memory: Memory) -> Pending[Rendered]:
        if isinstance(prompt, Conversation) and not tokenizer.has_chat_template:
            return ready(bound_without_tokenizer(prompt))
        shown = _as_shown(prompt) if isinstance(prompt, Conversation) else prompt
        rendering = begin_rendering(shown, tokenizer, self.max_model_len or _LONGEST_PROMPT, memory)
        return rendering.then(lambda rendered: Rendered(prompt, rendered.tokens))


def _as_shown(chat: Conversation) -> Conversation:
    """An upstream lists every tool, and enforces a schema without putting it in the prompt."""
    return replace(chat, answer=None, unlisted_tools=()) if chat.answer or chat.unlisted_tools else chat
