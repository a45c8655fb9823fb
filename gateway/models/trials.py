"""Quick checks of a member that is about to be added. They load no weights and generate no token."""

import asyncio
from collections.abc import Collection
from typing import NamedTuple

from saltgate.billing.models.upstreams import UpstreamConfig
from saltgate.engine.checkpoints.checkpoint import local_path
from saltgate.engine.config import EngineConfig
from saltgate.engine.models.heads.published import head_for, locate_draft
from saltgate.engine.plans import Plan, config_for, locate, plan_of, tokenizer_of

_PATIENCE_SECONDS = 3


class UpstreamTrial(NamedTuple):
    problem: str | None
    refuses_the_key: bool = False


def try_engine(config: EngineConfig, own: Collection[str]) -> Plan:
    """Raises `ModelError` for a model or settings that no engine would take. It may download small files.

    `own` names the settings that were given for this model.
    """
    checkpoint = locate(config.model, weights=local_path(config.model).is_dir())
    tokenizer_of(checkpoint)  # for its errors
    usable = config_for(plan := plan_of(checkpoint), config, own)
    if draft := usable.draft_model:
        locate_draft(draft, weights=local_path(draft).is_dir())
        head_for(usable, checkpoint)  # for its errors
    return plan


async def try_upstream(config: UpstreamConfig) -> UpstreamTrial:
    # aiohttp takes memory.
    from saltgate.gateway.backends.upstream.client import EXCHANGE_ERRORS, UpstreamClient, cause_of
    from saltgate.gateway.backends.upstream.listing import list_models

    try:
        async with UpstreamClient(config) as client, asyncio.timeout(_PATIENCE_SECONDS):
            listing = await list_models(client, config)
    except EXCHANGE_ERRORS as error:
        return UpstreamTrial(cause_of(error))
    if listing.problem or listing.has_the_model:
        return UpstreamTrial(listing.problem, listing.status == 401)
    if listing.names:
        return UpstreamTrial(f"it does not list {config.model!r}, but has {listing.names[0][:200]!r}")
    return UpstreamTrial("it lists no models; check that its url is the base URL")
