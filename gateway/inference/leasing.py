"""Prepares a request's prompts for the leases, and passes purges on."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from billing.accounts.schemas import Tenant
from billing.caching.breakpoints import (
    Breakpoint,
    Breakpoints,
    Deepest,
    Marker,
    breakpoints_of,
    seconds_on_sale,
)
from billing.caching.classes import Part, classify, reusable_tokens, tokens_of
from billing.caching.prefixes import Prefix, fingerprints_of, trail_of
from billing.caching.quotas import Plan, Room, plan_snapshots, plan_writes
from billing.caching.schemas import Coverage, Stretch
from billing.caching.snapshots import covering, with_branch
from billing.catalog import Catalog
from billing.clock import Clock, milliseconds
from billing.tokens import Tokens
from engine.messages import UNSETTLED_TOKENS
from engine.text.chat import Message
from engine.text.places import Place, ToolPlace
from gateway.admission.leases import Leases
from gateway.backends.interface import Backend, Conversation, Keeper, Prompt, Rendered
from gateway.config import GatewayConfig
from gateway.errors import invalid, unsupported
from gateway.inference.request import InferenceRequest
from gateway.inference.settlement import Admission
from gateway.telemetry import metrics

_FOLLOW_SECONDS = 0.2


@dataclass(frozen=True)
class LeasedPrompt:
    """A prompt for a model that sells leases."""

    admission: Admission
    length: int
    prefix: Prefix
    breakpoints: Breakpoints
    keeper: Keeper
    leasing: "Leasing"

    @property
    def at_ms(self) -> int:
        return milliseconds(self.admission.admitted_at)

    @property
    def room(self) -> Room:
        return self.leasing.room_for(self.admission.caller.tenant, self.keeper)

    @property
    def dearest(self) -> Tokens:
        """If it reads nothing."""
        return tokens_of(self._classify(Coverage(), 0))

    @property
    def reusable(self) -> int:
        return reusable_tokens(self.length, self.prefix.block_size)

    @property
    def snapshot_offsets(self) -> list[int] | None:
        """See `CacheUse`."""
        if not self.prefix.snapshot_tokens:
            return None
        end = _deepest(self.length, self.prefix.block_size).implicit
        offsets = sorted({one.offset for one in self.breakpoints.valid})
        return offsets or ([end] if end >= self.breakpoints.least_tokens else [])

    def beside(self, coverage: Coverage) -> Self:
        """With the breakpoints that depend on what is leased."""
        if not self.prefix.snapshot_tokens:
            return self
        return replace(self, breakpoints=with_branch(self.breakpoints, coverage, self.at_ms))

    def stretches(self, coverage: Coverage, breakpoints: Sequence[Breakpoint]) -> list[Stretch]:
        """The leases that it can be read from."""
        if self.prefix.snapshot_tokens:
            return covering(coverage.snapshots, breakpoints, self.reusable, self.at_ms)
        return coverage.stretches

    def plan(self, coverage: Coverage) -> Plan | None:
        if self.prefix.snapshot_tokens:
            return plan_snapshots(
                self.prefix, self.length, self.breakpoints.valid, coverage, self.at_ms, self.room
            )
        return plan_writes(self.length, self.breakpoints.valid, coverage, self.at_ms, self.room)

    async def expected_reads(self, reusable: int) -> int:
        return tokens_of(self._classify(await self.leasing.leases.find(self.prefix), reusable)).cache_read

    def _classify(self, coverage: Coverage, reused: int) -> list[Part]:
        breakpoints = self.breakpoints.valid
        return classify(self.length, breakpoints, self.stretches(coverage, breakpoints), self.at_ms, reused)


class Leasing:
    def __init__(
        self,
        leases: Leases,
        backends: Mapping[str, Backend],
        catalog: Catalog,
        config: GatewayConfig,
        clock: Clock,
    ) -> None:
        self.leases = leases
        self.clock = clock
        self.keepers = {name: backend.keeper for name, backend in backends.items() if backend.keeper}
        self.keeps_history = config.cache_history_days > 0
        self._catalog = catalog
        self._default_share = config.cache_share
        self._purged: dict[str, int] = {}
        for model in self.keepers:
            metrics.count(metrics.lost_tokens, model, by=0)  # or its first rise would not show

    def room_for(self, tenant: Tenant, keeper: Keeper) -> Room:
        pool, has_room = keeper.info.keepable_tokens, keeper.occupancy.has_room
        return Room(pool, tenant.limits.cache_tokens, self._default_share, has_room)

    async def prepare(
        self, admission: Admission, request: InferenceRequest, rendered: list[Rendered], salt: bytes
    ) -> list[LeasedPrompt]:
        """One for each prompt, or none if the model sells no leases. Raises if a marker cannot be kept to."""
        if (keeper := self.keepers.get(request.model)) is None:
            if param := request.first_cache_param:
                raise unsupported(param, f"'{param}' (this model sells no cache leases)")
            return []
        if request.caching.default_ttl:
            seconds_on_sale(*request.caching.default_ttl, admission.price)
        pairs = zip(request.prompts, rendered, strict=True)
        return await asyncio.to_thread(
            lambda: [self._prepare(admission, request, keeper, *pair, salt) for pair in pairs]
        )

    def was_purged(self, prefix: Prefix) -> bool:
        return self._catalog.cache_epochs.get(prefix.tenant_id, 0) > prefix.epoch

    async def pass_on_purges(self) -> None:
        if not (epochs := dict(self._catalog.cache_epochs.items() - self._purged.items())):
            return
        for keeper in self.keepers.values():
            keeper.purge(epochs)
        if await self.leases.purge(epochs):
            self._purged |= epochs

    async def follow_purges(self) -> None:
        while True:
            await self.pass_on_purges()
            await asyncio.sleep(_FOLLOW_SECONDS)

    def _prepare(
        self,
        admission: Admission,
        request: InferenceRequest,
        keeper: Keeper,
        prompt: Prompt,
        rendered: Rendered,
        salt: bytes,
    ) -> LeasedPrompt:
        chat = prompt if isinstance(prompt, Conversation) else Conversation([])
        end = rendered.tokens, len(chat.messages)
        markers = [
            Marker(offset, _messages_up_to(one.place, chat), one.ttl, one.param, not one.place)
            for one, offset in zip(chat.markers, rendered.marker_offsets, strict=True)
        ]
        tenant, block_size = admission.caller.tenant, keeper.info.block_size
        snapshot_tokens = keeper.info.snapshot_tokens
        deepest = _deepest(rendered.tokens, block_size) if snapshot_tokens else None
        breakpoints = breakpoints_of(
            markers, end if request.caching.implicit else None, admission.price, block_size, deepest
        )
        if (param := request.caching.prewarm) and not (breakpoints.valid or breakpoints.ignored):
            raise invalid(param, f"'{param}' needs a cache breakpoint, and this request has none; mark one.")
        trail = trail_of(rendered.token_ids, salt, request.model, block_size)
        messages = fingerprints_of(_with_tools_in_the_first(chat), salt)
        prefix = Prefix(
            tenant.id, tenant.cache_epoch, request.model, block_size, trail, messages, snapshot_tokens
        )
        return LeasedPrompt(admission, rendered.tokens, prefix, breakpoints, keeper, self)


def _deepest(length: int, block_size: int) -> Deepest:
    """So that the same prompt can resume from a marked one, and the next turn from an implicit one."""
    settled = max(0, length - UNSETTLED_TOKENS)
    return Deepest(reusable_tokens(length, block_size), settled - settled % block_size)


def _messages_up_to(place: Place | ToolPlace | None, chat: Conversation) -> int:
    if place is None:
        return len(chat.messages)
    return place.message + 1 if isinstance(place, Place) else 0


def _with_tools_in_the_first(chat: Conversation) -> Sequence[Message]:
    """So that a miss which other tools caused is not put down to a later message."""
    if not chat.tools:
        return chat.messages
    return [{**chat.messages[0], "tools": [tool.declaration for tool in chat.tools]}, *chat.messages[1:]]
