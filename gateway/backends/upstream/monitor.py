"""Watches one upstream: whether it is up, and what server it is."""

import asyncio
import time
from collections import deque
from contextlib import suppress

import structlog

from saltgate.billing.core.outage import Outage
from saltgate.billing.models.upstreams import UpstreamConfig
from saltgate.gateway.backends.upstream.client import EXCHANGE_ERRORS, UpstreamClient, cause_of, hang_up
from saltgate.gateway.backends.upstream.encoder_probe import (
    FoundEncoder,
)
from saltgate.gateway.backends.upstream.examination import description_of, examine
from saltgate.gateway.backends.upstream.kinds import KINDS
from saltgate.gateway.backends.upstream.listing import PROBE_HEADERS, Listing, list_models
from saltgate.gateway.backends.upstream.profile import ServerProfile

_LISTING_SECONDS = 2.0
_LONG_LIST, _LONG_LISTING_SECONDS = 20, 30
_PROBE_AGAIN_SECONDS = 30
_MOST_WAIT_SECONDS = 20
_LEAST_PATIENCE_SECONDS = 1.0
_TIMES_SLOWER = 3

_log = structlog.get_logger()


class UpstreamMonitor:
    """Lists the server's models every few seconds, and probes it whenever it may be another server."""

    def __init__(self, name: str, config: UpstreamConfig, client: UpstreamClient) -> None:
        self.problem: str | None = None
        self.heard_at = 0.0  # when a job last got anything from it
        self.context = config.max_model_len
        self.profile = ServerProfile.assumed(config, KINDS[config.kind or "other"])
        self.model_kind = config.model_kind
        self.encoder: FoundEncoder | None = None
        self._name = name
        self._config = config
        self._client = client
        self._outage = Outage(f"the upstream {config.name} of {name}")
        self._has_answered = False
        self._listing_times = deque([0.0], maxlen=8)
        self._listing: Listing | None = None
        self._probing: asyncio.Task[None] | None = None
        self._is_known = asyncio.Event()  # as well as it will be for now

    async def best_profile(self) -> ServerProfile:
        """Waits a while for a probe that is under way."""
        if not self._is_known.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_known.wait(), _MOST_WAIT_SECONDS)
        return self.profile

    @property
    def description(self) -> str:
        return description_of(self.profile, self.model_kind)

    @property
    def is_up(self) -> bool:
        return self._has_answered and self.problem is None

    @property
    def is_starting(self) -> bool:
        return self.problem is None and not self._is_known.is_set()

    def note_down(self, cause: str) -> None:
        """It is down until it next lists its models."""
        self.problem = cause
        self._outage.begin(cause)

    async def responds(self) -> bool:
        """Whether it sends anything within several times what listing its models usually takes."""
        began = time.monotonic()
        try:
            async with asyncio.timeout(
                max(_LEAST_PATIENCE_SECONDS, _TIMES_SLOWER * max(self._listing_times))
            ):
                hang_up(await self._client.send("/models", PROBE_HEADERS))
        except EXCHANGE_ERRORS as error:
            if self.heard_at < began:
                self.note_down(cause_of(error))
                return False
        return True

    async def run(self) -> None:
        try:
            while True:
                await self._check()
                listed_at = time.monotonic()
                while time.monotonic() - listed_at < self._pause_seconds:  # noqa: ASYNC110  (it may shorten)
                    await asyncio.sleep(_LISTING_SECONDS / 4)
        finally:
            if self._probing:
                self._probing.cancel()

    @property
    def _pause_seconds(self) -> float:
        """A long list is a hosted service's, which may be behind many models here, and limits requests."""
        if self.problem:
            return _LISTING_SECONDS / 2
        is_long = self._listing and len(self._listing.names) > _LONG_LIST
        return _LONG_LISTING_SECONDS if is_long else _LISTING_SECONDS

    async def _check(self) -> None:
        began = time.monotonic()
        try:
            problem = self._note(await list_models(self._client, self._config))
            if self.is_up or not self._has_answered:  # or the length of a freeze would count
                self._listing_times.append(time.monotonic() - began)
        except EXCHANGE_ERRORS as error:
            problem = cause_of(error)
            self._is_known.set()
            if not isinstance(error, TimeoutError):  # which is how a busy server answers
                self._listing = None
            elif self.heard_at > began:
                problem = None
        self._has_answered = True
        if problem:
            self.note_down(problem)
        else:
            self.problem = None
            self._outage.end()

    def _note(self, listing: Listing) -> str | None:
        """Returns the listing's problem. One that has any is probed only once, since it tells nothing new."""
        before, self._listing = self._listing, listing
        if listing.problem and self._probing:
            return listing.problem
        self.context = listing.context
        # Only a warning, since some servers answer to any name.
        if listing.names and not listing.has_the_model and (not before or before.names != listing.names):
            _log.warning(
                "the upstream does not list its model; set its `model` to one that it lists",
                upstream=self._name,
                model=self._config.model,
                listed=listing.names[:20],
            )
        if (
            not before
            or before.problem
            or before.kind is not listing.kind
            or before.model_kind != listing.model_kind
        ):
            if self._probing:
                self._probing.cancel()
            if listing.kind is not self.profile.kind or not self.profile.is_probed:
                self.profile = ServerProfile.assumed(self._config, listing.kind)
                self._is_known.clear()
            self._probing = asyncio.create_task(self._probe(listing))
        return listing.problem

    async def _probe(self, listing: Listing) -> None:
        outage = Outage(f"probing the upstream {self._name}")
        while True:
            try:
                found = await examine(self._client, self._config, listing._replace(context=self.context))
            except EXCHANGE_ERRORS as error:
                outage.begin(cause_of(error))
                self._is_known.set()
            else:
                self.profile, self.encoder, self.model_kind = found.profile, found.encoder, found.model_kind
                _log.info("upstream probed", upstream=self._name, found=self.description)
                return self._is_known.set()
            await asyncio.sleep(min(_LISTING_SECONDS + outage.seconds, _PROBE_AGAIN_SECONDS))
