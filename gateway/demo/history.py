"""Lives through the demo's days one by one, on a clock of its own."""

import random
from collections.abc import Callable
from datetime import UTC, datetime, time, timedelta

from msgspec.structs import replace

from billing.accounts.keys import issue_key
from billing.accounts.repository import get_tenant
from billing.accounts.schemas import NewKey
from billing.accounts.tenants import create_tenant
from billing.activity.tally import Tally
from billing.amounts import Amount
from billing.catalog import Catalog
from billing.clerk import expire_due_promotions
from billing.ids import new_id
from billing.invoices.closing import GRACE, close_months
from billing.invoices.months import Month
from billing.invoices.overdue import chase_overdue
from billing.invoices.repository import list_invoices
from billing.invoices.schemas import NewCreditNote, NewPayment
from billing.invoices.settling import create_credit_note, credit_tenant, pay_invoice
from billing.ledger.schemas import NewCredit
from billing.metering.schemas import Posting
from billing.metering.service import post_usage
from billing.plans.service import create_plan
from billing.prices.schemas import NewPrice
from billing.prices.service import create_price
from billing.promotions.schemas import NewPromotion
from billing.promotions.service import add_promotion
from billing.settings.service import update_settings
from billing.store.database import Database
from billing.store.installation import mark_as_demo
from billing.store.transaction import PageRequest, Transaction
from gateway.config import GatewayConfig
from gateway.demo import cast
from gateway.demo.serving import PretendServer
from gateway.demo.traffic import Prompt, prompts_of

_ACTOR = "demo"
_DAY = timedelta(days=1)
_CACHE_HISTORY = timedelta(days=GatewayConfig.cache_history_days)
_TOP_UP, _TOP_UP_BELOW = Amount(50), Amount(20)


class History:
    def __init__(self, database_url: str, end: datetime, days: int) -> None:
        self.requests = 0
        self._end, self._days = end, days
        self._now = self._start = datetime.combine(end.astimezone(UTC), time(), UTC) - (days - 1) * _DAY
        self._chance = random.Random(0)
        self._database = Database(database_url, lambda: self._now)
        self._catalog = Catalog(self._database)
        self._tally = Tally(self._database, new_id("wrk", self._now))
        self._server = PretendServer(self._catalog, self._tally, self._database.clock, self._chance)
        self._customers: dict[str, cast.Customer] = {}  # by tenant
        self._programs: dict[str, cast.Program] = {}  # by key
        self._unsent: list[Prompt] = []

    async def live(self, on_day: Callable[[], None]) -> None:
        try:
            async with self._database.write(_ACTOR) as tx:
                await self._open_for_business(tx)
            for index in range(self._days):
                await self._serve(self._start + index * _DAY, busyness=0.55 + 0.65 * index / self._days)
                await self._keep_the_books()
                on_day()
        finally:
            await self._database.close()

    async def _open_for_business(self, tx: Transaction) -> None:
        await mark_as_demo(tx)
        await update_settings(tx, cast.SETTINGS)
        plan_ids: dict[str, str] = {}
        for customer in cast.CUSTOMERS:
            if (plan := customer.plan) and plan.name not in plan_ids:
                plan_ids[plan.name] = (await create_plan(tx, plan)).id
            tenant = await create_tenant(tx, replace(customer.tenant, plan_id=plan and plan_ids[plan.name]))
            self._customers[tenant.id] = customer
            for program in customer.programs:
                self._programs[(await issue_key(tx, tenant.id, NewKey(program.key_name))).id] = program
            if tenant.billing == "prepaid":
                await add_promotion(
                    tx, tenant.id, NewPromotion(Amount(10), "Synthetic welcome credit", tx.now + 60 * _DAY)
                )
        for model in cast.MODELS:
            await create_price(tx, NewPrice(model.name, model.rates(95), currency="EUR"))
            await create_price(tx, NewPrice(model.name, model.rates()))
        large, largest_tenant = cast.LARGE, next(iter(self._customers))
        await create_price(
            tx,
            NewPrice(
                large.name, large.rates(85), largest_tenant, effective_from=tx.now + self._days // 2 * _DAY
            ),
        )
        next_month = Month.containing(self._end + 7 * _DAY, UTC).end
        await create_price(tx, NewPrice(cast.SMALL.name, cast.SMALL.rates(80), effective_from=next_month))

    async def _serve(self, day: datetime, busyness: float) -> None:
        await self._catalog.refresh()
        for caller in self._catalog.callers():
            self._unsent += prompts_of(caller, self._programs[caller.key.id], day, busyness, self._chance)
        until, postings = min(day + _DAY, self._end), []
        for prompt in sorted((one for one in self._unsent if one.at < until), key=lambda one: one.at):
            self._now = prompt.at
            if posting := self._server.answer(prompt):
                # A server would have forgotten the older leases and prompts by now.
                postings.append(
                    posting if prompt.at > self._end - _CACHE_HISTORY else Posting(posting.record)
                )
        self._now, self._unsent = until, [one for one in self._unsent if one.at >= until]
        self.requests += len(postings)
        if postings:
            async with self._database.write() as tx:
                await post_usage(tx, postings)
        await self._tally.save()

    async def _keep_the_books(self) -> None:
        self._now = min(self._now + GRACE, self._end)
        await expire_due_promotions(self._database)
        await close_months(self._database)
        await chase_overdue(self._database)
        async with self._database.write(_ACTOR) as tx:
            for tenant_id, customer in self._customers.items():
                if (
                    customer.tenant.billing == "prepaid"
                    and (await get_tenant(tx, tenant_id)).balance < _TOP_UP_BELOW
                ):
                    await credit_tenant(tx, tenant_id, NewCredit(_TOP_UP, f"Synthetic top-up of {tx.now:%F}"))
            for invoice in (await list_invoices(tx, PageRequest(), status="finalized")).data:
                customer = self._customers[invoice.tenant_id]
                if (
                    customer.pays_after_days
                    and invoice.created_at + customer.pays_after_days * _DAY <= tx.now
                ):
                    if customer.tenant.tax_percent:
                        await create_credit_note(
                            tx, invoice.id, NewCreditNote("Synthetic goodwill", min(Amount(5), invoice.total))
                        )
                    await pay_invoice(tx, invoice.id, NewPayment())
