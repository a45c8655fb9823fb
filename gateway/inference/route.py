"""Where a request goes: to a member of its model, and if that fails to another, or to a fallback."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from itertools import product

import msgspec
from msgspec.structs import replace

from saltgate.billing.accounts.schemas import Caller
from saltgate.engine.errors import InvalidRequestError
from saltgate.gateway.backends.routing.index import PrefixIndex
from saltgate.gateway.backends.routing.router import CachedPrefix
from saltgate.gateway.errors import ApiError
from saltgate.gateway.images import SentImage
from saltgate.gateway.inference.grammars import GrammarTrials
from saltgate.gateway.inference.render import render
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.models.member import Member, able_to_show
from saltgate.gateway.models.model import ServedModel
from saltgate.gateway.models.registry import ModelRegistry
from saltgate.gateway.models.target import Target
from saltgate.gateway.prompts import Conversation, ConversationMessage, MessagePart, Prompt, TextPart

MOST_ATTEMPTS = 4
"""At each model. A request that kills its server must not take a whole pool."""

_IMAGE_BYTES = 1024

_Choice = tuple[ServedModel, Member]


class Route:
    """Chooses members for one request, each once. The one that it chose last counts the request as its load.

    Members that are well come first, model by model. Then come those that seem down, since a try costs less
    than a refusal. Embeddings go to no fallback, since its vectors could not be compared with the model's.
    """

    def __init__(
        self,
        models: ModelRegistry,
        index: PrefixIndex,
        trials: GrammarTrials,
        caller: Caller,
        model: ServedModel,
        request: InferenceRequest,
    ) -> None:
        self.caller = caller
        self.name_sent = request.model
        self.has_alternatives = model.has_alternatives
        self._models = models
        self._index = index
        self._trials = trials
        self._model = model
        self._request = request
        self._omitted_count = len(request.omissions.ignored)
        self._names = [model.name, *(() if request.kind == "embedding" else model.definition.fallbacks)]
        self._tried: dict[Member, str] = {}  # with its model's name
        self._current: Member | None = None

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *exception: object) -> None:
        self.leave()

    @property
    def has_a_well_member_left(self) -> bool:
        models = filter(None, map(self._models.find, self._names))
        return any(self._candidates(model, must_be_well=True) for model in models)

    def is_a_fallback(self, model: ServedModel) -> bool:
        """A successor that takes over while the request runs is one too."""
        return model.name != self._model.name

    async def first_target(self) -> tuple[InferenceRequest, Target]:
        """Raises what the model refuses, and `ApiError` if nobody can take the request."""
        chosen = await self._choose()
        if chosen and not self.is_a_fallback(chosen[0]):
            return await self._render(*chosen)
        # A model that is off sale is not served by way of its fallbacks.
        self._models.price_at(self._models.clock(), self.caller, self._model, self._request.paid_tier)
        if found := await self._first_that_renders(chosen):
            return found
        raise self._model.unavailable()

    async def next_target(self) -> tuple[InferenceRequest, Target] | None:
        return await self._first_that_renders(await self._choose())

    def leave(self) -> None:
        if self._current:
            self._current.load -= 1
            self._current = None

    async def _first_that_renders(self, chosen: _Choice | None) -> tuple[InferenceRequest, Target] | None:
        while chosen:
            self._request.omissions.keep_first(self._omitted_count)
            with suppress(ApiError, InvalidRequestError):
                return await self._render(*chosen)
            chosen = await self._choose()
        return None

    async def _render(self, model: ServedModel, member: Member) -> tuple[InferenceRequest, Target]:
        memory = self._models.memory_for(self.caller, self._request.caching)
        return await render(self._request, model, member, self._trials, memory)

    async def _choose(self) -> _Choice | None:
        self.leave()
        for must_be_well, name in product((True, False), self._names):
            if not (model := self._models.find(name)) or not (
                members := self._candidates(model, must_be_well)
            ):
                continue
            if len(model.members) == 1:
                return model, self._take(model, members[0])
            if self._request.encoding:  # no cache would serve it
                return model, self._take(model, model.choose(members, {}))
            prompt, salt = _as_numbers(self._request.prompts[0]), self._salt(model)
            cached = await self._index.look_up(model.numbers.values(), prompt, salt)
            # A member that was removed during that wait may be closed, so the model is looked at again.
            if (model := self._models.find(name)) and (members := self._candidates(model, must_be_well)):
                member = self._take(model, self._preferred(model, members, cached))
                self._index.note(model.numbers[member], prompt, salt)
                self._index.flush(salt)
                return model, member
        return None

    def _preferred(
        self, model: ServedModel, members: list[Member], cached: dict[int, CachedPrefix]
    ) -> Member:
        """A request that marks a breakpoint waits for the engine, since no upstream can sell it a lease."""
        if model.engine in members and self._request.caching.first_lease_param(self._request.prompts):
            return model.engine
        return model.choose(members, cached)

    def _candidates(self, model: ServedModel, must_be_well: bool) -> list[Member]:
        attempts = list(self._tried.values()).count(model.name)
        is_closed = model.definition.draining and not attempts  # one that it has is still its own
        if is_closed or attempts >= MOST_ATTEMPTS or (self.is_a_fallback(model) and not self._may_use(model)):
            return []
        prompt, members = self._request.prompts[0], list(model.fitting_members)
        if isinstance(prompt, Conversation) and prompt.asks_about_an_image:
            members = able_to_show(prompt, members)  # the others would call an outage the request's fault
        members = [one for one in members if one.takes(self._request.tier) and one not in self._tried]
        if must_be_well:
            members = [one for one in members if one.is_well_for(self.caller.tenant.id)]
        return able_to_show(prompt, members)

    def _may_use(self, fallback: ServedModel) -> bool:
        try:
            self._models.price_at(self._models.clock(), self.caller, fallback, self._request.paid_tier)
        except ApiError:
            return False
        return self.caller.may_use(fallback.name) and fallback.kind in (None, self._request.kind)

    def _salt(self, model: ServedModel) -> bytes:
        caching = self._request.caching
        return self._models.catalog.cache_salt(self.caller.tenant, caching.salt, caching.key, model.name)

    def _take(self, model: ServedModel, member: Member) -> Member:
        self._tried[member], self._current = model.name, member
        member.load += 1
        return member


def _as_numbers(prompt: Prompt) -> Sequence[int]:
    """A prompt in a form that needs no tokenizer, and begins as the conversation's earlier turns did.

    Each number is four bytes of it, which is about a token.
    """
    whole = [prompt.tools, _without_whole_images(prompt)] if isinstance(prompt, Conversation) else prompt
    text = msgspec.json.encode(whole)
    numbers = array("I")
    numbers.frombytes(text[: len(text) - len(text) % numbers.itemsize])
    return numbers


def _without_whole_images(conversation: Conversation) -> Sequence[ConversationMessage]:
    """An image keeps its digest, and about as many of its bytes as its tokens would have."""
    if not conversation.all_images:
        return conversation.messages

    def shortened(part: MessagePart) -> MessagePart:
        if isinstance(part, SentImage):
            return TextPart(part.digest.hex() + part.data[:_IMAGE_BYTES].hex())
        return part

    return [replace(one, parts=list(map(shortened, one.parts))) for one in conversation.messages]
