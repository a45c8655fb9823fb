"""Checks the other servers that the gateway needs: Ray and the upstreams."""

import asyncio
from collections.abc import Iterator

from saltgate.billing.core.errors import ConflictError
from saltgate.billing.models.api_keys import with_stored_key
from saltgate.billing.models.upstreams import UpstreamConfig
from saltgate.billing.pools.repository import all_replicas
from saltgate.gateway.cluster.address import check_reach
from saltgate.gateway.doctor.findings import Finding, Setup
from saltgate.gateway.store import run_job


def check_ray(setup: Setup) -> Iterator[Finding]:
    """Check that Ray takes connections, and report the replicas as a running gateway last saw them."""
    if not (address := setup.config.ray_address):
        return
    check_reach(address)
    yield Finding("ok", "ray", f"{address} takes connections")
    for replica in run_job(setup.config.database_url, all_replicas) if setup.is_migrated else ():
        subject, status = f"replica {replica.number} of {replica.model}", replica.status
        if replica.model not in setup.config.pools:
            advice = f"unless another gateway does, use `saltgate replicas remove {replica.id} --force`"
            yield Finding("warn", subject, f"these settings do not serve its model; {advice}")
        elif status.phase == "ready":
            yield Finding("ok", subject, f"{replica.state}, on {status.host}")
        else:
            text = f"{status.phase} {status.detail}".strip() + "; watch it with `saltgate replicas list`"
            yield Finding("FAIL" if status.phase == "failed" else "warn", subject, text)


def check_upstreams(setup: Setup) -> Iterator[Finding]:
    for name, model in setup.models.items():
        tokens = setup.stored_models[name].api_keys if name in setup.stored_models else {}
        for upstream in model.upstreams:
            subject = (
                f"upstream {upstream.name} of {name}" if len(model.upstreams) > 1 else f"upstream {name}"
            )
            try:
                config = with_stored_key(upstream, tokens.get(upstream.name), setup.config.cipher)
            except ConflictError as error:
                yield Finding("FAIL", subject, str(error))
            else:
                yield asyncio.run(_try_upstream(subject, config))


async def _try_upstream(subject: str, config: UpstreamConfig) -> Finding:
    """Lists its models and probes it, as a worker does."""
    # Every command loads this module, and aiohttp takes memory.
    from saltgate.gateway.backends.upstream.client import EXCHANGE_ERRORS, UpstreamClient, cause_of
    from saltgate.gateway.backends.upstream.examination import description_of, examine
    from saltgate.gateway.backends.upstream.listing import list_models

    async with UpstreamClient(config) as client:
        try:
            listing = await list_models(client, config)
        except EXCHANGE_ERRORS as error:
            return Finding("FAIL", subject, f"cannot reach {config.url}: {cause_of(error)}")
        if listing.problem:
            return Finding("FAIL", subject, f"{config.url}: {listing.problem}")
        if not listing.names:
            return Finding(
                "warn", subject, f"{config.url} answers, but lists no models; check that it is the base URL"
            )
        if not listing.has_the_model:
            advice = f"set its `model` to one that it does, such as {listing.names[0]}"
            return Finding("warn", subject, f"{config.url} does not list {config.model}; {advice}")
        try:
            found = await examine(client, config, listing)
        except EXCHANGE_ERRORS as error:
            return Finding("FAIL", subject, f"{config.url} failed a request for one token: {cause_of(error)}")
    text = f"{config.url} serves {config.model}, and is {description_of(found.profile, found.model_kind)}"
    if found.encoder:
        return Finding("ok", subject, text)
    if config.cache_isolation not in (None, found.profile.isolation):
        return Finding("warn", subject, f"{text}, since it takes no cache_salt")
    if listing.kind.truncates_prompts and not listing.context:
        return Finding("warn", subject, f"{text}. It cuts long prompts in silence, so set its max_model_len")
    return Finding("ok", subject, text)
