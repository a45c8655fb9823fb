"""A prompt as the leases see it: its block hashes, its breakpoints, and what follows from what is leased."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.caching.breakpoints import (
    Breakpoint,
    BreakpointLimits,
    Breakpoints,
    Marker,
    breakpoints_of,
)
from saltgate.billing.caching.classes import classify, reusable_tokens, tokens_of
from saltgate.billing.caching.prefixes import Prefix, block_hashes_of, message_hashes_of
from saltgate.billing.caching.quotas import CacheCapacity, WritePlan, plan_snapshots, plan_writes
from saltgate.billing.caching.schemas import Coverage, LeaseSegment
from saltgate.billing.caching.snapshots import covering, with_branch
from saltgate.billing.core.clock import milliseconds
from saltgate.billing.prices.tokens import Tokens
from saltgate.engine.messages import UNSETTLED_TOKENS
from saltgate.engine.text.chat import Chat, Message
from saltgate.engine.text.positions import ToolPosition
from saltgate.engine.text.segments import Memory
from saltgate.engine.vision.tiles import identities_by_block
from saltgate.gateway.admission.terms import RequestTerms
from saltgate.gateway.backends.interface import CacheRetention, Rendered
from saltgate.gateway.errors import invalid
from saltgate.gateway.prompts import CacheOptions, Conversation, PartPosition, Prompt

_QUICK_TOKENS, _QUICK_MESSAGES = 65_536, 256


@dataclass(frozen=True)
class LeasedPrompt:
    """A prompt for a model that sells leases. `default_share` of the pool is a tenant's without a quota."""

    terms: RequestTerms
    length: int
    prefix: Prefix
    breakpoints: Breakpoints
    retention: CacheRetention
    default_share: float
    is_scored: bool = False  # so the engine computes all of it, even what is leased and billed as a read
    ends_at: datetime | None = None  # when its model retires
    refused_at: int | None = None  # the end of a write for which the engine had no room

    @classmethod
    def of(
        cls,
        terms: RequestTerms,
        options: CacheOptions,
        prompt: Prompt,
        rendered: Rendered,
        salt: bytes,
        memory: Memory,
        retention: CacheRetention,
        default_share: float,
        ends_at: datetime | None,
    ) -> Self:
        """Hashes the prompt, which may take a while. Raises if a marker cannot be kept to."""
        chat = prompt if isinstance(prompt, Conversation) else Conversation([])
        markers = [
            Marker(offset, _messages_up_to(one.position, chat), one.ttl, one.param, not one.position)
            for one, offset in zip(chat.markers, rendered.marker_offsets, strict=True)
        ]
        block_size, snapshot_tokens = retention.info.block_size, retention.info.snapshot_tokens
        end = (rendered.tokens, len(chat.messages)) if options.implicit else None
        deepest = _deepest(rendered.tokens, block_size) if snapshot_tokens else None
        breakpoints = breakpoints_of(markers, end, terms.price, block_size, deepest)
        if (param := options.prewarm) and not (breakpoints.valid or breakpoints.ignored):
            raise invalid(param, f"'{param}' needs a cache breakpoint, and this request has none; mark one.")
        tenant, model = terms.caller.tenant, terms.price.model
        images = identities_by_block(rendered.images.tiles, block_size)
        block_hashes = block_hashes_of(rendered.token_ids, salt, model, block_size, images, memory)
        messages = message_hashes_of(_with_tools_in_the_first(chat.chat), salt)
        prefix = Prefix(
            tenant.id, tenant.cache_epoch, model, block_size, block_hashes, messages, snapshot_tokens
        )
        is_scored = rendered.preparation.is_scored
        return cls(terms, rendered.tokens, prefix, breakpoints, retention, default_share, is_scored, ends_at)

    @property
    def at_ms(self) -> int:
        return milliseconds(self.terms.admitted_at)

    @property
    def room(self) -> CacheCapacity:
        return room_for(self.terms.caller.tenant, self.retention, self.default_share, self.refused_at)

    @property
    def dearest(self) -> Tokens:
        """Its tokens by class if nothing is read from the cache, which is what a hold must cover."""
        return self.tokens_with(Coverage(), 0)

    @property
    def reusable(self) -> int:
        return reusable_tokens(self.length, self.prefix.block_size)

    @property
    def snapshot_offsets(self) -> list[int] | None:
        """Where it would have snapshots kept, or `None` if the model has no recurrent state."""
        if not self.prefix.snapshot_tokens:
            return None
        end = _deepest(self.length, self.prefix.block_size).implicit
        offsets = sorted({one.offset for one in self.breakpoints.valid})
        return offsets or ([end] if end >= self.breakpoints.least_tokens else [])

    def with_branch(self, coverage: Coverage) -> Self:
        """For a model with recurrent state, adds a breakpoint where the prompt leaves what is leased."""
        if not self.prefix.snapshot_tokens:
            return self
        return replace(self, breakpoints=with_branch(self.breakpoints, coverage, self.at_ms))

    def segments(self, coverage: Coverage, breakpoints: Sequence[Breakpoint]) -> list[LeaseSegment]:
        """The leases that the prompt can be read from."""
        if self.prefix.snapshot_tokens:
            return covering(coverage.snapshots, breakpoints, self.reusable, self.at_ms)
        return coverage.segments

    def plan(self, coverage: Coverage) -> WritePlan | None:
        """Which of its breakpoints are written, or `None` if it must wait for another writer."""
        breakpoints = self.with_branch(coverage).breakpoints.valid
        time_left = (self.ends_at - self.terms.admitted_at).total_seconds() if self.ends_at else math.inf
        if any(one.seconds > time_left for one in breakpoints):
            return WritePlan([], "retirement")
        if self.prefix.snapshot_tokens:
            return plan_snapshots(self.prefix, self.length, breakpoints, coverage, self.at_ms, self.room)
        return plan_writes(self.length, breakpoints, coverage, self.at_ms, self.room)

    def tokens_with(self, coverage: Coverage, reused: int) -> Tokens:
        """Its tokens by class, under these leases and if the engine reused so many."""
        breakpoints = self.breakpoints.valid
        leased = self.segments(coverage, breakpoints)
        return tokens_of(classify(self.length, breakpoints, leased, self.at_ms, reused))


def is_quick_to_hash(prompt: Prompt, rendered: Rendered) -> bool:
    """Whether it takes only a few milliseconds, even if none of it is remembered."""
    messages = len(prompt.messages) if isinstance(prompt, Conversation) else 0
    return rendered.tokens <= _QUICK_TOKENS and messages <= _QUICK_MESSAGES


def room_for(
    tenant: Tenant, retention: CacheRetention, default_share: float, refused_at: int | None = None
) -> CacheCapacity:
    occupancy = retention.occupancy
    room, quota = occupancy.room, tenant.limits.cache_tokens
    return CacheCapacity(room.size, room.free, quota, default_share, occupancy.takes_writes, refused_at)


def _deepest(length: int, block_size: int) -> BreakpointLimits:
    """The last snapshots that the same prompt can resume from (marked), and the next turn (implicit)."""
    settled = max(0, length - UNSETTLED_TOKENS)
    return BreakpointLimits(reusable_tokens(length, block_size), settled - settled % block_size)


def _messages_up_to(position: PartPosition | ToolPosition | None, chat: Conversation) -> int:
    if position is None:
        return len(chat.messages)
    return position.message + 1 if isinstance(position, PartPosition) else 0


def _with_tools_in_the_first(chat: Chat) -> Sequence[Message]:
    """The messages with the tools in the first, so that a miss which tools caused blames no later one."""
    if not chat.tools:
        return chat.messages
    return [{**chat.messages[0], "tools": [tool.declaration for tool in chat.tools]}, *chat.messages[1:]]
