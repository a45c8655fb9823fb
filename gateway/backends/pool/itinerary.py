"""Which replicas one request goes to, one after another."""

from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from saltgate.billing.pools.schemas import ReplicaRole
from saltgate.engine.messages import Allowance, Event, Failed, Finished, Generate, NoRoom, RetainedRange
from saltgate.engine.sampling_params import SamplingParams
from saltgate.gateway.backends.pool.members import Member, Members, PrefixSource
from saltgate.gateway.backends.pool.placement import offers
from saltgate.gateway.backends.routing.router import CachedPrefix
from saltgate.gateway.telemetry import metrics


class Leg(NamedTuple):
    """What to send to one replica, and where that can fetch the prompt's blocks."""

    member: Member
    request: Generate
    source: PrefixSource | None
    is_prefill: bool = False


class Itinerary:
    """One attempt at a request. Each leg's last event is to be put in `ending`, which decides the next."""

    def __init__(self, members: Members, request: Generate) -> None:
        self.ending: Event = _no_replica(request)
        self._members = members
        self._request = request
        self._cached: dict[int, CachedPrefix] = {}

    async def legs(self) -> AsyncIterator[Leg]:
        """Prefills at one replica if that pays, and decodes at another."""
        members, request, decoder, source = self._members, self._request, None, None
        keeps = keeps_of(request)
        if members.has_choice:
            self._cached = await members.look_up(request.prompt, request.salt, request.tiles, keeps)
        if members.ready("prefill") and (decoders := members.ready("decode")):
            decoder = members.choose(decoders, self._cached)
            source = await self._find_source(decoder, must_ask=True)
        new_tokens = len(request.prompt) - (source.tokens if source else 0)

        # Leased blocks are kept where their prompt is computed, so with a prefill pool, there.
        if decoder and (keeps or new_tokens >= members.config.prefill_min_tokens):
            async for leg in self._legs_at("prefill", _prompt_alone(request), source):
                yield leg._replace(is_prefill=True)
            if isinstance(self.ending, Failed):
                metrics.count(metrics.replica_retries, members.model)
            elif isinstance(self.ending, Finished) and not self.ending.aborted:
                source = await members.best_source([leg.member], request.prompt, request.salt, request.tiles)
                request = replace(request, retention=None, has_logprobs=True)
            else:
                return

        is_gone = decoder and decoder.condition != "ready" and members.ready("decode")
        if decoder and not (is_gone or keeps_of(request)):
            yield Leg(decoder, request, source)
        else:
            async for leg in self._legs_at("decode", request, source):
                yield leg

    async def _legs_at(
        self, role: ReplicaRole, request: Generate, source: PrefixSource | None
    ) -> AsyncIterator[Leg]:
        """One leg, or more while replicas refuse for want of room. The ending is `NoRoom` if all do."""
        members, retention = self._members, request.retention if keeps_of(request) else None
        choose = partial(members.choose, cached=self._cached)
        if retention and (ready := members.ready(role)):
            self.ending = NoRoom(request.request_id)
            for member, copies in offers(ready, retention, self._cached, choose):
                offered = replace(request, retention=replace(retention, copies=copies))
                yield Leg(member, offered, source or await self._find_source(member))
                if not isinstance(self.ending, NoRoom):
                    return
            if retention.new:
                return
            # A read is never declined. Its blocks are renewed wherever they are, even on a draining replica.
            source = await members.best_source(
                members.connected(), request.prompt, request.salt, request.tiles, retention.renewed
            )
        if ready := members.ready(role):
            member = source.member if retention and source and source.member in ready else choose(ready)
            yield Leg(member, request, source or await self._find_source(member))
        else:
            self.ending = _no_replica(request)

    async def _find_source(self, member: Member, *, must_ask: bool = False) -> PrefixSource | None:
        """The replica that has most of the prompt.

        Replicas answer only between steps, so they are asked only if another may have more than `member`.
        """
        members, request, cached = self._members, self._request, self._cached
        if request.is_to_be_scored:  # no cache has logits, so it is computed whole
            return None
        renewed = request.retention.renewed if request.retention else []
        leased = min(max((keep.stop for keep in renewed), default=0), members.reusable(request.prompt))
        if max((one.tokens for one in cached.values()), default=0) < leased:
            # The directory has lost it, or knows it only roughly.
            others = [one for one in members.connected() if one is not member]
        else:
            others = members.likely_holders(cached, cached.get(member.replica.number, CachedPrefix()).tokens)
        if others or must_ask:
            return await members.best_source([member, *others], request.prompt, request.salt, request.tiles)
        # `member` should have the lease, but may have lost its disk. Naming a peer costs nothing otherwise.
        copies = [one for one in members.likely_holders(cached) if one is not member] if leased else []
        return PrefixSource(copies[0], leased) if copies else None


def keeps_of(request: Generate) -> list[RetainedRange]:
    return request.retention.renewed + request.retention.new if request.retention else []


def _prompt_alone(request: Generate) -> Generate:
    """The request to compute the prompt, with its logprobs if they are asked for, and to generate nothing."""
    sampling = SamplingParams(max_tokens=1, echo=request.sampling.echo, logprobs=request.sampling.logprobs)
    return replace(request, sampling=sampling, allowance=Allowance(0, True), grammar=None, bad_words=[])


def _no_replica(request: Generate) -> Failed:
    return Failed(request.request_id, "No replica of the model is ready.")
