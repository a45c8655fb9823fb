"""Finds out what server an upstream is, which fields it takes, and whether its cache honours salts."""

import asyncio
import random
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import msgspec

from saltgate.engine.text.chat import Json
from saltgate.engine.text.turns import TemplateConstraints
from saltgate.gateway import sse
from saltgate.gateway.backends.upstream import wire
from saltgate.gateway.backends.upstream.client import UpstreamClient, hang_up, whole_body
from saltgate.gateway.backends.upstream.config import UpstreamConfig
from saltgate.gateway.backends.upstream.kinds import KINDS, CacheBehaviour, KindName, ServerKind
from saltgate.gateway.backends.upstream.profile import ServerProfile
from saltgate.gateway.backends.upstream.refusals import RefusalError
from saltgate.gateway.backends.upstream.wire import UpstreamError

HEADERS = {"x-saltgate-probe": "1"}

_LISTING_SECONDS = 10
_ANSWER_SECONDS = 120
_KINDS_BY_OWNER: dict[str | None, KindName] = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llama.cpp",
    "library": "ollama",
    "saltgate": "saltgate",
    "openai-internal": "openai",
}
# What Saltgate would add to a request by itself, if the server takes it.
_ADDITIONS: dict[str, Json] = {
    "stream_options": {"stream_options": {"include_usage": True}},
    "continuous_usage_stats": {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    "cache_salt": {"cache_salt": "probe"},
    "chat_template_kwargs": {"chat_template_kwargs": {"enable_thinking": False}},
}
# Orders of roles that agents send, and that some chat templates refuse.
_ORDERS = {
    "no_system": ("system", "user"),
    "system_first": ("system", "user", "assistant", "system", "user"),
    "alternation": ("user", "user"),
}
_TEMPLATE = re.compile("jinja|template|role|system", re.IGNORECASE)  # llama.cpp answers 500 when one raises
_WORDS = "salt sea rock wind rain sand wave tide fish boat rope sail star moon fire stone".split()  # noqa: SIM905
_CACHED_WORDS = 1200  # hosted models cache nothing under 1,024 tokens
_CLEARLY_SOONER_SECONDS = 0.01


class Listing(NamedTuple):
    """What a server's list of models tells: their names, its kind, and the context of the configured one."""

    names: list[str]
    has_the_model: bool
    kind: ServerKind
    context: int | None


async def list_models(client: UpstreamClient, config: UpstreamConfig) -> Listing:
    """A server need not list its models, but it must answer, and take our key. Raises `EXCHANGE_ERRORS`."""
    async with asyncio.timeout(_LISTING_SECONDS):
        body = await (answer := await client.send("/models", HEADERS)).read()
    if answer.status in (401, 403):
        raise UpstreamError(f"it answered with status {answer.status}; check its api_key")
    if answer.status >= 500 and answer.status != 501:
        raise UpstreamError(f"it answered with status {answer.status}")
    models = wire.read_models(body) or []
    kind = KINDS[config.kind or _kind_of(models, answer.headers)]
    # llama.cpp has one model, and answers to any name.
    own = [
        model
        for model in models
        if model.id == config.model or (kind.name == "llama.cpp" and len(models) == 1)
    ]
    context = config.max_model_len or (own[0].context if own else None)
    return Listing([model.id for model in models], bool(own), kind, context)


def _kind_of(models: list[wire.ListedModel], headers: Iterable[str]) -> KindName:
    if any(name.lower() == "openai-version" for name in headers) or any(
        one.lifecycle_status for one in models
    ):
        return "openai"
    if any(model.canonical_slug for model in models):
        return "openrouter"
    owners = {_KINDS_BY_OWNER.get(model.owned_by) for model in models} - {None}
    return (owners.pop() or "other") if len(owners) == 1 else "other"


def assumed_profile(config: UpstreamConfig, kind: ServerKind) -> ServerProfile:
    """What is safe to go by until a probe has ended."""
    return ServerProfile(
        config,
        kind,
        kind.cache,
        frozenset(_ADDITIONS.keys() - {"stream_options"} if kind.name == "other" else ()),
    )


class _Answer(NamedTuple):
    seconds: float
    is_hit: bool


class Probe:
    """Sends a few requests for one token each. Only those teach anything, so no tenant can mislead it."""

    def __init__(self, client: UpstreamClient, config: UpstreamConfig, listing: Listing) -> None:
        self._client = client
        self._config = config
        self._kind = listing.kind
        self._words = min(_CACHED_WORDS, (listing.context or 10**6) // 6)
        self._limit = "max_tokens"
        self._has_chat = True

    async def run(self) -> ServerProfile:
        """Raises one of `EXCHANGE_ERRORS` if the server fails."""
        kind, config = self._kind, self._config
        profile = ServerProfile(config, kind, kind.cache, is_probed=True)
        if kind.name == "saltgate":
            return profile
        if kind.has_slots:
            async with asyncio.timeout(_LISTING_SECONDS):
                properties = await (await self._client.send("/props", HEADERS)).read()
            profile = replace(profile, slots=wire.read_slot_count(properties))
        additions = {name: fields for name, fields in _ADDITIONS.items() if name not in kind.lacks}
        every_order = (*_ORDERS["system_first"], "user")
        if not await self._takes(
            every_order, {name: one for fields in additions.values() for name, one in fields.items()}
        ):
            await self._find_a_plain_request()
            refuses = frozenset(
                [name for name, one in additions.items() if not await self._takes(fields=one)]
            )
            profile = replace(
                profile, refuses=refuses, constraints=await self._constraints(), limit_field=self._limit
            )
        if kind.cache == "shared" or config.cache_isolation or config.kind not in (None, "other"):
            return profile
        return replace(profile, cache=await self._cache(profile))

    async def _find_a_plain_request(self) -> None:
        """Some models want the limit's newer name, and one without a chat template takes only prompts."""
        for self._limit in ("max_tokens", "max_completion_tokens"):
            if await self._takes():
                return
        self._limit, self._has_chat = "max_tokens", False
        await self._ask(["Hi"], {})

    async def _constraints(self) -> TemplateConstraints | None:
        refuses = {name: self._has_chat and not await self._takes(roles) for name, roles in _ORDERS.items()}
        rest = dict.fromkeys(("short_ids", "single_calls", "user_last"), False)
        return TemplateConstraints(**refuses, **rest) if any(refuses.values()) else None

    async def _cache(self, profile: ServerProfile) -> CacheBehaviour:
        """One round confirms what is expected. Anything else takes three, since load and routing mislead."""
        rounds = [await self._cache_round(profile)]
        if rounds[0] not in ("unknown", profile.cache):
            rounds += [await self._cache_round(profile), await self._cache_round(profile)]
        if rounds.count("shared") > 1:
            return "shared"
        return "salted" if set(rounds) == {"salted"} else profile.cache

    async def _cache_round(self, profile: ServerProfile) -> CacheBehaviour:
        """Sends a new prompt, repeats it, repeats it under another salt, and sends another new one."""
        own, other = secrets.token_hex(), secrets.token_hex()
        text, fresh = (" ".join(random.choices(_WORDS, k=self._words)) for _ in range(2))
        usage = {} if "stream_options" in profile.lacks else _ADDITIONS["stream_options"]

        async def ask(prompt: str, salt: str) -> _Answer:
            return await self._ask(
                [prompt], usage | ({} if "cache_salt" in profile.lacks else {"cache_salt": salt})
            )

        first, again, across = await ask(text, own), await ask(text, own), await ask(text, other)
        if again.is_hit and not first.is_hit:
            return "shared" if across.is_hit or "cache_salt" in profile.lacks else "salted"
        cold = min(first.seconds, (await ask(fresh, other)).seconds)
        is_sooner = across.seconds < min(cold / 2, cold - _CLEARLY_SOONER_SECONDS)
        return "shared" if is_sooner or (across.is_hit and not first.is_hit) else "unknown"

    async def _takes(self, roles: Iterable[str] = ("user",), fields: Json | None = None) -> bool:
        roles = list(roles)
        try:
            await self._ask(["Hi"] * len(roles), fields or {}, roles)
        except RefusalError as refusal:
            if refusal.status in (400, 404, 422) or (refusal.status == 500 and refusal.mentions(_TEMPLATE)):
                return False
            raise
        return True

    async def _ask(self, texts: list[str], fields: Json, roles: Iterable[str] = ("user",)) -> _Answer:
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        path, prompt = (
            ("/chat/completions", {"messages": messages})
            if self._has_chat
            else ("/completions", {"prompt": texts[0]})
        )
        body = {"model": self._config.model, **prompt, "stream": True, self._limit: 1, **fields}
        began = time.perf_counter()
        async with asyncio.timeout(_ANSWER_SECONDS):
            answer = await self._client.send(path, HEADERS, msgspec.json.encode(body))
            try:
                data = await whole_body(answer)
            finally:
                hang_up(answer)
        seconds = time.perf_counter() - began
        if answer.status != 200:
            raise RefusalError.of_answer(answer.status, data, answer.headers)
        is_stream = "json" not in answer.content_type
        chunks = (
            wire.read_chunks(sse.EventReader().feed(data, is_last=True))
            if is_stream
            else [wire.read_whole(data)]
        )
        for chunk in chunks:
            if chunk.error:
                raise RefusalError.of_event(chunk.error)
        return _Answer(seconds, any(one.usage and one.usage.cached > one.usage.prompt / 2 for one in chunks))
