"""What a request's cache postings do to the table of leases."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from msgspec import Struct

from saltgate.billing.caching.prefixes import Prefix
from saltgate.billing.caching.schemas import CachePosting, CacheUse, Grant
from saltgate.billing.core.ids import new_id

PostingsByRequest = Mapping[str, Sequence[CachePosting]]


class LeaseRow(Struct, frozen=True):
    """A row of `leases`. If one has its tenant, tip and start, it renews that instead."""

    id: str
    tenant_id: str
    model: str
    tip: str
    start: int
    stop: int
    ttl: int
    expires_ms: int
    request_id: str
    prefix: Prefix


class Superseded(Struct, frozen=True):
    """The leases with a tip that lie inside a new one, and end no later. So a conversation has one row."""

    owner: str
    inner_tip: str
    outer_start: int
    outer_stop: int
    outer_expires_ms: int

    def includes(self, row: LeaseRow) -> bool:
        """Whether a row with this owner and tip is one of them."""
        is_smaller = row.start > self.outer_start or row.stop < self.outer_stop
        return is_smaller and row.start >= self.outer_start and row.expires_ms <= self.outer_expires_ms


def uses_in(by_request: PostingsByRequest) -> list[CacheUse]:
    return [one.use for own in by_request.values() for one in own if one.use]


def grants_in(by_request: PostingsByRequest) -> list[tuple[str, Grant, list[int]]]:
    """Each grant, between its request's id and its posting's `earlier_stops`."""
    return [
        (request_id, one.grant, one.earlier_stops)
        for request_id, own in by_request.items()
        for one in own
        if one.grant
    ]


def rows_of(grant: Grant, request_id: str, now: datetime) -> Iterator[LeaseRow]:
    prefix = grant.prefix
    for span in grant.spans:
        yield LeaseRow(
            new_id("lease", now),
            prefix.tenant_id,
            prefix.model,
            prefix.hash_at(span.stop),
            span.start,
            span.stop,
            span.ttl,
            span.expires_ms,
            request_id,
            prefix.up_to(span.stop, prefix.message_count),
        )


def superseded_by(grant: Grant, earlier_stops: list[int]) -> Iterator[Superseded]:
    prefix = grant.prefix
    for span in grant.spans:
        for stop in (*(one for one in earlier_stops if span.start < one < span.stop), span.stop):
            yield Superseded(prefix.tenant_id, prefix.hash_at(stop), span.start, span.stop, span.expires_ms)
