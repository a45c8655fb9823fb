"""The served models: their files, how they would run, and their prices. No weights are fetched or loaded."""

from collections.abc import Callable, Iterator
from functools import partial

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models.health import PENDING
from saltgate.billing.models.repository import health_of
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.repository import all_prices
from saltgate.engine.checkpoints.checkpoint import Checkpoint, local_path
from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.models.heads.published import locate_draft
from saltgate.engine.plans import Plan, config_for, locate, plan_of
from saltgate.gateway.doctor.findings import Finding, Setup
from saltgate.gateway.models.engine_settings import engine_config
from saltgate.gateway.server.models import check_all_leases_hold
from saltgate.gateway.store import run_job


def check_models(setup: Setup) -> Iterator[Finding]:
    plans: dict[str, Plan] = {}
    runs_here = not setup.config.ray_address
    specs = {name: spec for name in setup.stored_models if (spec := setup.models[name].engine_spec)}
    stored = {name: engine_config(spec, setup.config.engine_defaults) for name, spec in specs.items()}
    own = {**setup.config.own_settings, **{name: spec.settings for name, spec in specs.items()}}
    configs = {**setup.engines, **stored}
    usable: dict[str, EngineConfig] = {}
    for name, config in configs.items():
        finding, checkpoint = _find(f"model {name}", config.model, locate, weights=runs_here)
        yield finding
        if checkpoint:
            plans[name] = plan = plan_of(checkpoint)
            try:
                usable[name] = config_for(plan, config, own.get(name, ()))
            except ModelError as error:
                yield Finding("FAIL", f"settings of {name}", str(error))
        if (draft := usable.get(name, config).draft_model) and runs_here:
            finding, checkpoint = _find(f"draft model of {name}", draft, locate_draft, weights=True)
            yield finding
            if not checkpoint:
                usable.pop(name, None)
    if usable and runs_here:
        from saltgate.gateway.doctor.fitting import check_fit  # it loads torch

        yield from check_fit(usable)
    if setup.is_migrated:
        run_job(setup.config.database_url, partial(check_all_leases_hold, configs, plans))
        health = run_job(setup.config.database_url, health_of)
        for name in stored:
            if (pending := health.get((name, PENDING))) and pending.state == "down":
                yield Finding("FAIL", f"engine of {name}", f"it did not load: {pending.detail}")


def check_prices(setup: Setup) -> list[Finding]:
    async def look(tx: Transaction) -> list[Finding]:
        prices, served = await all_prices(tx), await tx.all(tenants, Tenant, tenants.c.suspended_at.is_(None))
        book, priced = PriceBook(prices), {price.model for price in prices}
        findings = []
        for model in setup.models:
            subject, remedy = f"price of {model}", "set one with `saltgate prices create`"
            paid = {tenant.id: book.in_force(model, tenant, tx.now) for tenant in served}
            unpriced = [tenant for tenant in served if not paid[tenant.id]]
            if model not in priced and not all(price.starter for price in prices):
                findings.append(Finding("FAIL", subject, f"it has none, so it is off sale; {remedy}"))
            elif model not in priced:
                text = f"the next start gives it a starter price; {remedy}"
                findings.append(Finding("warn", subject, text))
            elif unpriced:
                one = unpriced[0]
                who = f"{len(unpriced)} of {len(served)} tenants, such as {one.name} in {one.currency}"
                text = f"none is in force for {who}, whose requests are refused; {remedy}"
                findings.append(Finding("warn" if any(paid.values()) else "FAIL", subject, text))
            elif any(price and price.starter for price in paid.values()):
                findings.append(Finding("warn", subject, f"tenants pay the starter price; {remedy}"))
            else:
                findings.append(Finding("ok", subject, "every tenant has one"))
        return findings

    return run_job(setup.config.database_url, look) if setup.is_migrated else []


def _find(
    subject: str, model: str, finder: Callable[..., Checkpoint], *, weights: bool
) -> tuple[Finding, Checkpoint | None]:
    try:
        checkpoint = finder(model, weights=weights and local_path(model).is_dir())
    except ModelError as error:
        return Finding("FAIL", subject, str(error)), None
    use = "" if (kind := checkpoint.kind) == "generation" else f" for {kind}"
    if weights and not checkpoint.has_weights:
        return Finding("warn", subject, f"supported{use}; the next start downloads its weights"), checkpoint
    return Finding("ok", subject, f"supported{use}, and in {checkpoint.folder}"), checkpoint
