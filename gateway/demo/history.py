"""Simulates the demo's days one by one, on a clock of its own."""

import random
from collections.abc import Callable
from datetime import UTC, datetime, time, timedelta

from msgspec.structs import replace

from saltgate.billing.accounts.keys import issue_key
from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import NewKey
from saltgate.billing.activity.recorder import ActivityRecorder
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import mark_as_demo
from saltgate.billing.core.store.transaction import PageRequest, Transaction
from saltgate.billing.costs.service import create_cost
from saltgate.billing.invoices.closing import GRACE, close_months
from saltgate.billing.invoices.contracts.commitments import create_commitment
from saltgate.billing.invoices.contracts.fixed_charges import create_fixed_charge
from saltgate.billing.invoices.credit_notes import create_credit_note
from saltgate.billing.invoices.listing import InvoiceFilter, list_invoices
from saltgate.billing.invoices.overdue import process_overdue
from saltgate.billing.invoices.schemas import NewCreditNote, NewPayment
from saltgate.billing.invoices.settling import credit_tenant, pay_invoice
from saltgate.billing.ledger.promotions import NewPromotion, add_promotion
from saltgate.billing.ledger.schemas import NewCredit
from saltgate.billing.metering.schemas import Posting
from saltgate.billing.metering.service import post_usage
from saltgate.billing.models.service import record_fixed_models
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.tenants import create_tenant
from saltgate.billing.prices.schemas import NewPrice
from saltgate.billing.prices.service import create_price
from saltgate.billing.workers.catalog import Catalog
from saltgate.billing.workers.jobs import expire_due_promotions
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.demo import profiles
from saltgate.gateway.demo.serving import DemoPrompt, SimulatedServer, prompts_of

_ACTOR = "demo"
_DAY = timedelta(days=1)
_CONTRACT = 365 * _DAY
_CACHE_HISTORY = timedelta(days=GatewayConfig.cache_history_days)
_TOP_UP, _TOP_UP_BELOW = Amount(50), Amount(20)


class DemoHistory:
    def __init__(self, database_url: str, end: datetime, days: int) -> None:
        self.requests = 0
        self._end, self._days = end, days
        self._now = self._start = datetime.combine(end.astimezone(UTC), time(), UTC) - (days - 1) * _DAY
        self._chance = random.Random(0)
        self._database = Database(database_url, lambda: self._now)
        self._catalog = Catalog(self._database)
        self._tally = ActivityRecorder(self._database, new_id("wrk", self._now))
        self._server = SimulatedServer(self._catalog, self._tally, self._database.clock, self._chance)
        self._customers: dict[str, profiles.Customer] = {}  # by tenant
        self._programs: dict[str, profiles.Program] = {}  # by key
        self._unsent: list[DemoPrompt] = []

    async def simulate(self, on_day: Callable[[], None]) -> None:
        try:
            async with self._database.write(_ACTOR) as tx:
                await self._create_tenants_and_prices(tx)
                await self._create_members_and_costs(tx)
            for index in range(self._days):
                await self._serve(self._start + index * _DAY, busyness=0.55 + 0.65 * index / self._days)
                await self._run_billing()
                on_day()
        finally:
            await self._database.close()

    async def _create_tenants_and_prices(self, tx: Transaction) -> None:
        await mark_as_demo(tx)
        await update_settings(tx, profiles.SETTINGS)
        plan_ids: dict[str, str] = {}
        for customer in profiles.CUSTOMERS:
            if (plan := customer.plan) and plan.name not in plan_ids:
                plan_ids[plan.name] = (await create_plan(tx, plan)).id
            tenant = await create_tenant(tx, replace(customer.tenant, plan_id=plan and plan_ids[plan.name]))
            self._customers[tenant.id] = customer
            for program in customer.programs:
                self._programs[(await issue_key(tx, tenant.id, NewKey(program.key_name))).id] = program
            if customer.commitment:
                await create_commitment(tx, tenant.id, customer.commitment)
            for charge in customer.fixed_charges:
                await create_fixed_charge(tx, tenant.id, charge)
            if tenant.billing == "prepaid":
                welcome = NewPromotion(Amount(10), "Synthetic welcome credit", tx.now + 60 * _DAY)
                await add_promotion(tx, tenant.id, welcome)
        for model in profiles.MODELS:
            await create_price(tx, NewPrice(model.name, model.rates(95), currency="EUR"))
            await create_price(tx, NewPrice(model.name, model.rates()))
        small, large, largest_tenant = profiles.SMALL, profiles.LARGE, next(iter(self._customers))
        halfway = tx.now + self._days // 2 * _DAY
        await create_price(tx, NewPrice(large.name, large.rates(85), largest_tenant, effective_from=halfway))
        next_month = Calendar().month_of(self._end + 7 * _DAY).end
        await create_price(tx, NewPrice(small.name, small.rates(80), effective_from=next_month))

    async def _create_members_and_costs(self, tx: Transaction) -> None:
        await record_fixed_models(tx, profiles.DEFINITIONS)
        for cost in profiles.COSTS:
            await create_cost(tx, replace(cost, effective_until=self._end + _CONTRACT))

    async def _serve(self, day: datetime, busyness: float) -> None:
        await self._catalog.refresh()
        for caller in self._catalog.callers():
            self._unsent += prompts_of(caller, self._programs[caller.key.id], day, busyness, self._chance)
        until, postings = min(day + _DAY, self._end), []
        for prompt in sorted((one for one in self._unsent if one.at < until), key=lambda one: one.at):
            self._now = prompt.at
            if posting := self._server.answer(prompt):
                # A server would have forgotten the older leases and prompts by now.
                is_recent = prompt.at > self._end - _CACHE_HISTORY
                postings.append(posting if is_recent else Posting(posting.record))
        self._now, self._unsent = until, [one for one in self._unsent if one.at >= until]
        self.requests += len(postings)
        if postings:
            async with self._database.write() as tx:
                await post_usage(tx, postings)
        await self._tally.save()

    async def _run_billing(self) -> None:
        self._now = min(self._now + GRACE, self._end)
        await expire_due_promotions(self._database)
        await close_months(self._database)
        await process_overdue(self._database)
        async with self._database.write(_ACTOR) as tx:
            for tenant_id, customer in self._customers.items():
                is_prepaid = customer.tenant.billing == "prepaid"
                if is_prepaid and (await get_tenant(tx, tenant_id)).balance < _TOP_UP_BELOW:
                    await credit_tenant(tx, tenant_id, NewCredit(_TOP_UP, f"Synthetic top-up of {tx.now:%F}"))
            for invoice in (await list_invoices(tx, PageRequest(), InvoiceFilter(status="finalized"))).data:
                customer = self._customers[invoice.tenant_id]
                if (days := customer.pays_after_days) and invoice.created_at + days * _DAY <= tx.now:
                    if customer.tenant.tax_percent:
                        goodwill = NewCreditNote("Synthetic goodwill", min(Amount(5), invoice.total))
                        await create_credit_note(tx, invoice.id, goodwill)
                    await pay_invoice(tx, invoice.id, NewPayment())
