"""One request's way through a pool. To the request path, it looks like one engine's answer."""

from collections.abc import AsyncIterator

from msgspec.structs import replace

from saltgate.engine.messages import (
    Allowance,
    Delta,
    Event,
    Failed,
    Finished,
    Generate,
    PromptLogprobs,
    RetainedRange,
    Started,
)
from saltgate.engine.sampling_params import SamplingParams
from saltgate.engine.text.chat_images import PromptImages
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.link import Lost
from saltgate.gateway.backends.pool.members import Member, Members, PrefixSource
from saltgate.gateway.backends.routing.router import CachedPrefix
from saltgate.gateway.telemetry import metrics


class RoutedRequest:
    """Routes one job, splits it between prefill and decode, and retries it if its replica is lost.

    What the first engine to begin the prompt reused is what is billed, whichever engines come after it.
    """

    def __init__(
        self, members: Members, request: Generate, control: JobControl, images: PromptImages
    ) -> None:
        self._members = members
        self._request = request
        self._control = control
        self._images = images
        self._ending: Event = Failed(request.request_id, "No replica of the model is ready.")
        self._has_replied = False
        self._reused: int | None = None
        self._furthest = 0  # in the prompt, at any engine
        self._reply: list[int] = []

    async def events(self) -> AsyncIterator[Event]:
        async for event in self._attempt():
            yield event
        # Only once more: a request that kills its engine must not take the whole pool.
        if isinstance(self._ending, Lost) and not self._has_replied and self._members.ready("decode"):
            metrics.count(metrics.replica_retries, self._members.model)
            async for event in self._attempt():
                yield event
        if isinstance(ending := self._ending, Finished):
            reused = self._reused or 0
            computed = max(0, self._furthest - reused)
            ending = replace(ending, reused_tokens=reused, computed_prompt_tokens=computed)
        yield ending

    async def _attempt(self) -> AsyncIterator[Event]:
        """Prefills at one replica if that pays, and decodes at another. The last event goes in `_ending`."""
        members, request = self._members, self._request
        cached = await members.look_up(request.prompt, request.salt, request.tiles, _keeps(request))
        if not (decoder := members.choose("decode", request, cached)):
            return
        may_split = bool(members.ready("prefill"))
        # No cache has logits, so a prompt that is to be scored is computed whole.
        source = (
            None if request.is_to_be_scored else await self._find_source(decoder, cached, must_ask=may_split)
        )
        new_tokens = len(request.prompt) - (source.tokens if source else 0)
        # Leased blocks are kept where their prompt is computed, so with a prefill pool, there.
        splits = may_split and (_keeps(request) or new_tokens >= members.config.prefill_min_tokens)

        if splits and (prefiller := members.choose("prefill", request, cached)):
            async for event in self._send_to(prefiller, _prompt_alone(request), source):
                if not isinstance(event, Delta):
                    yield event
            if isinstance(self._ending, Failed):
                metrics.count(metrics.replica_retries, members.model)
            elif isinstance(self._ending, Finished) and not self._ending.aborted:
                source = await members.best_source([prefiller], request.prompt, request.salt, request.tiles)
                request = replace(request, retention=None, has_logprobs=True)
            else:
                return
            if decoder.condition != "ready":
                decoder = members.choose("decode", self._request, cached) or decoder

        request = replace(request, allowance=self._control.allowance)
        async for event in self._send_to(decoder, request, source):
            if isinstance(event, Delta):
                self._has_replied = True
                self._reply += event.token_ids if event.choice == 0 else ()
            yield event
        if isinstance(self._ending, Finished) and self._reply:
            members.note(decoder, request.prompt + self._reply, request.salt, request.tiles)

    async def _find_source(
        self, decoder: Member, cached: dict[int, CachedPrefix], *, must_ask: bool
    ) -> PrefixSource | None:
        """The replica that has most of the prompt.

        Replicas answer only between steps, so they are asked only if another may have more than `decoder`.
        """
        members, request = self._members, self._request
        renewed = request.retention.renewed if request.retention else []
        leased = min(max((keep.stop for keep in renewed), default=0), members.reusable(request.prompt))
        if max((one.tokens for one in cached.values()), default=0) < leased:
            others = members.connected()  # the directory has lost it, or knows it only roughly
        else:
            others = members.likely_holders(cached, cached.get(decoder.replica.number, CachedPrefix()).tokens)
        if others or must_ask:
            return await members.best_source(
                dict.fromkeys([decoder, *others]), request.prompt, request.salt, request.tiles
            )
        # `decoder` should have the lease, but may have lost its disk. Naming a peer costs nothing otherwise.
        copies = [one for one in members.likely_holders(cached) if one is not decoder] if leased else []
        return PrefixSource(copies[0], leased) if copies else None

    async def _send_to(
        self, member: Member, request: Generate, source: PrefixSource | None
    ) -> AsyncIterator[Started | PromptLogprobs | Delta]:
        """One replica's logprobs and deltas, and its start if it is the first to start."""
        members = self._members
        if not self._control.is_aborted:
            members.note(member, request.prompt, request.salt, request.tiles, _keeps(request))
            metrics.count(metrics.replica_requests, members.model, member.replica.number)
        peer = members.peer_of(member, source)
        request = replace(request, peer=peer, is_under_way=self._reused is not None)
        async for event in member.link.generate(request, self._control, self._images):
            if isinstance(event, Delta | PromptLogprobs):
                yield event
            elif isinstance(event, Started):
                if event.transfer:
                    metrics.count(metrics.transfers, members.model, event.transfer)
                if self._reused is None:
                    self._reused = event.reused_tokens
                    yield event
            else:
                self._ending = event
        if isinstance(ending := self._ending, Finished):
            self._furthest = max(self._furthest, ending.reused_tokens + ending.computed_prompt_tokens)


def _prompt_alone(request: Generate) -> Generate:
    """The request to compute the prompt, with its logprobs if they are asked for, and to generate nothing."""
    sampling = SamplingParams(max_tokens=1, echo=request.sampling.echo, logprobs=request.sampling.logprobs)
    return replace(request, sampling=sampling, allowance=Allowance(0, True), grammar=None, bad_words=[])


def _keeps(request: Generate) -> list[RetainedRange]:
    return request.retention.renewed + request.retention.new if request.retention else []
