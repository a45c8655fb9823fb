"""Probes an upstream in the way that suits its model's kind, which it may have to find first."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from saltgate.billing.models.upstreams import UpstreamConfig
from saltgate.engine.messages import ModelKind
from saltgate.gateway.backends.upstream.client import EXCHANGE_ERRORS, UpstreamClient
from saltgate.gateway.backends.upstream.encoder_probe import (
    FoundEncoder,
    find_encoder,
    kind_by_name,
    kinds_to_try,
    lacks_the_route,
)
from saltgate.gateway.backends.upstream.listing import Listing
from saltgate.gateway.backends.upstream.probe import Probe
from saltgate.gateway.backends.upstream.profile import ServerProfile
from saltgate.gateway.backends.upstream.wire import UpstreamError


class Findings(NamedTuple):
    profile: ServerProfile
    encoder: FoundEncoder | None = None

    @property
    def model_kind(self) -> ModelKind:
        return self.encoder.kind if self.encoder else "generation"


def description_of(profile: ServerProfile, kind: ModelKind | None) -> str:
    if kind in (None, "generation"):
        return profile.description
    return f"{'a server of no known kind' if profile.kind.name == 'other' else profile.kind.name}, for {kind}"


async def examine(client: UpstreamClient, config: UpstreamConfig, listing: Listing) -> Findings:
    """Raises one of `EXCHANGE_ERRORS` if the server fails.

    Without a stated kind or a telling name, a model is an encoder only if it refuses to generate.
    """
    assumed, stated = ServerProfile.assumed(config, listing.kind), config.model_kind or listing.model_kind

    async def as_an_encoder(kinds: list[ModelKind]) -> Findings:
        return Findings(replace(assumed, is_probed=True), await find_encoder(client, assumed, kinds))

    if stated and stated != "generation":
        return await as_an_encoder([stated])
    kinds = kinds_to_try(assumed, likely := stated or kind_by_name(config.model))
    if likely and not stated:
        with suppress(*EXCHANGE_ERRORS):
            return await as_an_encoder(kinds)
    try:
        return Findings(await Probe(client, assumed, listing.context).run())
    except UpstreamError as error:
        if lacks_the_route(error) and not likely:
            with suppress(*EXCHANGE_ERRORS):
                return await as_an_encoder(kinds)
        raise
