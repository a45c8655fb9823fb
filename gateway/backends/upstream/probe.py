"""Finds out which fields an upstream takes, whether it takes images, and whether its cache honours salts."""

import asyncio
import io
import random
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import msgspec
from PIL import Image

from saltgate.engine.text.chat import Json
from saltgate.engine.text.turns import TemplateConstraints
from saltgate.gateway.backends.upstream import wire
from saltgate.gateway.backends.upstream.client import EXCHANGE_ERRORS, UpstreamClient, hang_up, whole_body
from saltgate.gateway.backends.upstream.images import image_url_part
from saltgate.gateway.backends.upstream.kinds import CacheBehaviour
from saltgate.gateway.backends.upstream.listing import PROBE_HEADERS
from saltgate.gateway.backends.upstream.profile import ADDITIONS, ServerProfile
from saltgate.gateway.backends.upstream.refusals import RefusalError
from saltgate.gateway.images import PNG, ImageFileData

_SOON_SECONDS = 2
_ANSWER_SECONDS = 120
_REFUSING_STATUSES = (400, 404, 405, 422, 501)
_TEMPLATE = re.compile("jinja|template|role|system", re.IGNORECASE)  # llama.cpp answers 500 when one raises
# Orders of roles that agents send, and that some chat templates refuse.
_ORDERS = {
    "no_system": ("system", "user"),
    "system_first": ("system", "user", "assistant", "system", "user"),
    "alternation": ("user", "user"),
}
_WORDS = "salt sea rock wind rain sand wave tide fish boat rope sail star moon fire stone".split()  # noqa: SIM905
_CACHED_WORDS = 1200  # hosted models cache nothing under 1,024 tokens
_MOST_REPLICAS = 8  # behind one address; with that many more tries, one lands where another did
_TIMED_ROUNDS = 4
_CLEARLY_SOONER_SECONDS = 0.01


class _Form(NamedTuple):
    """A form of request. Some models want the limit's newer name or a larger one, and some have no chat."""

    is_chat: bool
    limit_field: str
    limit: int


_FORMS = [
    *(
        _Form(True, field, limit)
        for limit, field in product((1, 256), ("max_tokens", "max_completion_tokens"))
    ),
    _Form(False, "max_tokens", 1),
]


class _Answer(NamedTuple):
    seconds: float
    is_hit: bool | None  # `None` if its usage says nothing of the cache
    prompt_tokens: int


class Probe:
    """Sends a few small requests. Only those teach anything, so no tenant can mislead it."""

    def __init__(self, client: UpstreamClient, assumed: ServerProfile, context: int | None) -> None:
        self._client = client
        self._profile = replace(assumed, refuses=frozenset(), is_probed=True)
        self._words = min(_CACHED_WORDS, (context or 10**6) // 6)
        self._form = _Form(True, assumed.limit_field, 1)

    async def gets_an_answer(self) -> bool:
        """Whether a request for one token is soon served, or refused for its form."""
        try:
            async with asyncio.timeout(_SOON_SECONDS):
                await self._refusal(self._form)
        except EXCHANGE_ERRORS:
            return False
        return True

    async def run(self) -> ServerProfile:
        """Raises one of `EXCHANGE_ERRORS` if the server fails."""
        kind, config = self._profile.kind, self._profile.config
        if kind.name == "saltgate":
            return replace(self._profile, cache=kind.cache)
        if kind.has_slots:
            async with asyncio.timeout(_ANSWER_SECONDS):
                async with await self._client.send("/props", PROBE_HEADERS) as answer:
                    properties = await whole_body(answer)
            self._profile = replace(self._profile, slots=wire.read_slot_count(properties))
        await self._find_refusals()
        if config.takes_images is not False:
            await self._try_an_image()
        if self._profile.cache != "unknown" or config.cache_isolation:
            return self._profile
        return replace(self._profile, cache=await self._cache())

    async def _find_refusals(self) -> None:
        """Most servers take all at once. Any other is asked for one thing at a time."""
        additions = {name: fields for name, fields in ADDITIONS.items() if name not in self._profile.lacks}
        everything = {name: value for fields in additions.values() for name, value in fields.items()}
        if not await self._refusal(self._form, (*_ORDERS["system_first"], "user"), everything):
            return
        form = self._form = await self._working_form()
        refuses = [name for name, fields in additions.items() if await self._refusal(form, fields=fields)]
        strict = {
            name: form.is_chat and bool(await self._refusal(form, roles)) for name, roles in _ORDERS.items()
        }
        constraints = TemplateConstraints(**strict, short_ids=False, single_calls=False, user_last=False)
        self._profile = replace(
            self._profile,
            refuses=frozenset(refuses),
            constraints=constraints if any(strict.values()) else None,
            limit_field=form.limit_field,
        )

    async def _try_an_image(self) -> None:
        """An answer that counts nothing for the image proves nothing, since some servers drop it."""
        if not self._form.is_chat:
            return
        text, fields = {"type": "text", "text": "Hi"}, self._profile.own_fields(secrets.token_hex())
        try:
            shown = [{"role": "user", "content": [text, image_url_part(_small_image())]}]
            with_it = await self._ask(self._form, shown, fields)
            without = await self._ask(self._form, [{"role": "user", "content": [text]}], fields)
        except EXCHANGE_ERRORS as error:
            if isinstance(error, RefusalError) and error.may_be_for_an_image:
                self._profile = replace(self._profile, took_an_image=False)
            return
        if (tokens := with_it.prompt_tokens - without.prompt_tokens) > 0:
            self._profile = replace(self._profile, took_an_image=True, image_tokens=tokens)

    async def _working_form(self) -> _Form:
        refusals = []
        for form in _FORMS:
            if not (refusal := await self._refusal(form)):
                return form
            refusals.append(refusal)
        raise refusals[0]

    async def _cache(self) -> CacheBehaviour:
        """The worse of what its two routes do, since servers have honoured salts on one before the other."""
        found = [await self._cache_on(self._form)]
        if found == ["salted"] and self._form.is_chat and not await self._refusal(_FORMS[-1]):
            found.append(await self._cache_on(_FORMS[-1]))
        if "shared" in found:
            return "shared"
        return "salted" if "salted" in found else self._profile.kind.cache

    async def _cache_on(self, form: _Form) -> CacheBehaviour:
        """Sends a new prompt, repeats it, and then repeats it under other salts."""
        text, salt = self._new_text(), secrets.token_hex()
        first, again = await self._ask_under(salt, form, text), await self._ask_under(salt, form, text)
        if first.is_hit or again.is_hit is None:
            return "shared" if await self._is_sooner_across_salts(form) else "unknown"
        is_expected = again.is_hit and self._profile.kind.cache == "salted"
        for _ in range(2 if is_expected else _MOST_REPLICAS):
            if (await self._ask_under(secrets.token_hex(), form, text)).is_hit:
                return "shared"
        return "salted" if again.is_hit else "unknown"

    async def _is_sooner_across_salts(self, form: _Form) -> bool:
        """Whether it is in every one of several rounds, since load alone can make it so in one."""
        for _ in range(_TIMED_ROUNDS):
            text = self._new_text()
            cold, repeated = [
                (await self._ask_under(secrets.token_hex(), form, text)).seconds for _ in range(2)
            ]
            if repeated > min(cold / 2, cold - _CLEARLY_SOONER_SECONDS):
                return False
        return True

    def _new_text(self) -> str:
        return " ".join(random.choices(_WORDS, k=self._words))

    async def _ask_under(self, salt: str, form: _Form, text: str) -> _Answer:
        return await self._ask(form, [{"role": "user", "content": text}], self._profile.own_fields(salt))

    async def _refusal(
        self, form: _Form, roles: Sequence[str] = ("user",), fields: Json | None = None
    ) -> RefusalError | None:
        try:
            await self._ask(form, [{"role": role, "content": "Hi"} for role in roles], fields or {})
        except RefusalError as refusal:
            if refusal.status in _REFUSING_STATUSES or (
                refusal.status == 500 and refusal.mentions(_TEMPLATE)
            ):
                return refusal
            raise
        return None

    async def _ask(self, form: _Form, messages: list[Json], fields: Json) -> _Answer:
        path = "/chat/completions" if form.is_chat else "/completions"
        body = {"model": self._profile.config.model, "stream": True, form.limit_field: form.limit, **fields}
        body |= {"messages": messages} if form.is_chat else {"prompt": messages[0]["content"]}
        began = time.perf_counter()
        async with asyncio.timeout(_ANSWER_SECONDS):
            answer = await self._client.send(path, PROBE_HEADERS, msgspec.json.encode(body))
            try:
                data = await whole_body(answer)
            finally:
                hang_up(answer)
        seconds, is_hit, prompt_tokens = time.perf_counter() - began, None, 0
        if answer.status != 200:
            raise RefusalError.of_answer(answer.status, data, answer.headers)
        for chunk in wire.AnswerReader().feed(data, is_last=True):
            if chunk.failure:
                raise RefusalError.of_event(chunk.failure)
            if chunk.usage:
                counts = chunk.usage.counts()
                prompt_tokens = counts.prompt or prompt_tokens
                if counts.cached or chunk.usage.prompt_tokens_details:
                    is_hit = is_hit or counts.cached > counts.prompt / 2
        return _Answer(seconds, is_hit, prompt_tokens)


def _small_image() -> ImageFileData:
    Image.new("RGB", (64, 64), "gray").save(file := io.BytesIO(), "PNG")
    return ImageFileData(file.getvalue(), PNG)
