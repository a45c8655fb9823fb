"""The served models: their files, how they would run, and their prices. Nothing is downloaded or loaded."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import errors, try_to_load_from_cache

from billing.accounts.schemas import Tenant
from billing.accounts.tables import tenants
from billing.prices.book import PriceBook
from billing.prices.repository import all_prices
from billing.store.transaction import Transaction
from engine.checkpoint import Checkpoint
from engine.config import EngineConfig
from engine.errors import ModelError
from engine.models.families import locate_model, read_plan
from engine.models.plan import ModelPlan
from gateway.doctor.findings import Finding, Setup
from gateway.server.models import check_leases_hold
from gateway.store import run_job


def check_models(setup: Setup) -> Iterator[Finding]:
    plans: dict[str, ModelPlan] = {}
    runs_here = not setup.config.ray_address
    for name, config in setup.models.items():
        if isinstance(config, EngineConfig):
            finding, plan = _find(f"model {name}", config.model, weights=runs_here)
            yield finding
            if config.draft_model and runs_here:
                yield _find(f"draft model of {name}", config.draft_model, weights=True)[0]
            if runs_here:
                yield _kernels(name, config, plan)
            if plan:
                yield from _fit(name, config, plan)
                plans[name] = plan
    if setup.is_migrated:
        found = {name: setup.models[name] for name in plans}
        run_job(setup.config.database_url, partial(check_leases_hold, found, plans), None)


def check_prices(setup: Setup) -> list[Finding]:
    async def look(tx: Transaction) -> list[Finding]:
        prices, served = await all_prices(tx), await tx.all(tenants, Tenant, tenants.c.suspended_at.is_(None))
        book, priced = PriceBook(prices), {price.model for price in prices}
        findings = []
        for model in setup.models:
            subject, remedy = f"price of {model}", "set one with `saltgate prices create`"
            paid = {tenant.id: book.in_force(model, tenant, tx.now) for tenant in served}
            unpriced = [tenant for tenant in served if not paid[tenant.id]]
            if model not in priced:
                findings.append(
                    Finding("warn", subject, f"the next start gives it a starter price; {remedy}")
                )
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

    return run_job(setup.config.database_url, look, None) if setup.is_migrated else []


def _find(subject: str, model: str, *, weights: bool) -> tuple[Finding, ModelPlan | None]:
    try:
        if (source := _on_this_host(model, weights)) is None:
            text = (
                f"{model} is not on this host; the next start downloads it, so see that it can reach the hub"
            )
            return Finding("warn", subject, text), None
        plan = read_plan(checkpoint := locate_model(source, weights=weights))
    except ModelError as error:
        return Finding("FAIL", subject, str(error)), None
    return Finding("ok", subject, f"supported, and in {checkpoint.folder}"), plan


def _on_this_host(model: str, weights: bool) -> str | None:
    """What opens it without a download, or `None` for a hub id that needs one."""
    if Path(model).expanduser().exists():
        return model
    try:
        config_file = try_to_load_from_cache(model, "config.json")
    except errors.HFValidationError:
        raise ModelError(f"{model} is neither a folder nor a hub id; correct --model") from None
    if isinstance(config_file, str):
        read_plan(checkpoint := Checkpoint(Path(config_file).parent))
        with suppress(ModelError):
            return str(Checkpoint.locate(str(checkpoint.folder), weights=weights).folder)
    return None


def _fit(name: str, config: EngineConfig, plan: ModelPlan) -> Iterator[Finding]:
    """What an engine would refuse on any machine."""
    from engine.distributed.shards import check_divides  # these load torch
    from engine.sizing import wanted_context

    try:
        check_divides(plan, config.tensor_parallel_size)
        wanted_context(config, plan)
    except ModelError as error:
        yield Finding("FAIL", f"settings of {name}", str(error))


def _kernels(name: str, config: EngineConfig, plan: ModelPlan | None) -> Finding:
    from engine.placement import Placement  # it loads torch

    subject = f"kernels of {name}"
    try:
        placement = Placement.choose(config, plan.dtype if plan else "bfloat16")
    except ModelError as error:
        return Finding("FAIL", subject, f"{error}; change --device, --kernels or the formats")
    kernels = placement.kernels.description
    return Finding("warn" if "(slow:" in kernels else "ok", subject, f"{placement.device.type}, {kernels}")
