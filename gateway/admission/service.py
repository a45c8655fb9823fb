from collections.abc import Sequence
from datetime import datetime

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.core.clock import milliseconds
from saltgate.billing.metering.schemas import Posting
from saltgate.billing.metering.spending import AnyTotal, Spending, Total
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission import refusals
from saltgate.gateway.admission.client import AdmissionClient
from saltgate.gateway.admission.counters import Counters, raise_to, reserved_rate, running_name
from saltgate.gateway.admission.end_users import EndUserBudgets
from saltgate.gateway.admission.expiry import PromotionExpiry
from saltgate.gateway.admission.hold import ActiveHold, Demand
from saltgate.gateway.admission.operations import Hold, Verdict
from saltgate.gateway.admission.reservation import Reservation
from saltgate.gateway.admission.shards import Shards
from saltgate.gateway.admission.totals import BudgetTotals

_PAUSES_TO_ADMIT = (0.05, 0.1, 0.2)  # rebuilding the store takes a moment, which a new request sits out


class Limiter:
    """Checks requests against rates, slots and money in the admission store, and takes what they need."""

    def __init__(self, shards: Shards, catalog: Catalog) -> None:
        self._shards = shards
        self._catalog = catalog
        self._expiry = PromotionExpiry(catalog)
        self._totals = BudgetTotals(shards, catalog)
        self._end_users = EndUserBudgets(shards, catalog)
        self._counters: dict[tuple[str, str], Counters] = {}  # by key and model

    async def admit(self, request_id: str, caller: Caller, at: datetime, demand: Demand) -> ActiveHold:
        """Checks all limits in one step. A refusal raises `ApiError`, and has used up none of them."""
        caller = await self._expiry.applied_to(caller, at)
        own, day = self._counters.get((caller.key.id, demand.model)), self._catalog.calendar.day_of(at)
        if own is None or not own.are_for(caller, day):
            own = self._counters[caller.key.id, demand.model] = Counters.of(caller, demand.model, day)
        if own.totals and demand.amount:
            await self._totals.require(own.totals)
        if demand.amount and caller.tenant.id in self._catalog.budget_policies:
            self._end_users.check_named(caller, demand.end_user)
            own = await self._end_users.added_to(own, demand.end_user)
        tokens = demand.prompt_tokens + demand.output_tokens
        hold = own.hold(request_id, milliseconds(at), demand.tier, demand.amount, tokens)
        link, admission = self._shards.of(caller.tenant.id), op.Admit(hold, demand.tokens_needed)
        if own.caps and own.caps[-1].generation is not None:
            verdict = await self._end_users.verdict(own, hold, lambda: _ask_up_to_date(link, admission))
        else:
            verdict = await _ask_up_to_date(link, admission)
        if verdict.decision != "granted":
            raise refusals.refusal(hold, verdict, own, demand.tokens_needed, may_shrink=demand.is_open_ended)
        return ActiveHold(link, self._catalog, self._totals, self._end_users, own, hold, verdict, demand)

    async def is_running(self, tenant_id: str, month: str) -> bool:
        """Whether any worker has yet to post a request that was admitted in that month, or may have."""
        none_allowed = op.Quota(running_name(tenant_id, month), 0)  # so the store takes nothing, and tells
        link = self._shards.of(tenant_id)
        probe = Hold(id="probe", admitted_ms=link.now_ms(), slots=[none_allowed])
        verdict = await link.ask(op.Admit(probe, 0), ())
        return verdict.decision == "closed" or any(verdict.running)

    async def reserve(self, request_id: str, caller: Caller, tokens: int) -> Reservation | None:
        """Takes so many of the tenant's reserved tokens for this minute, if they are left."""
        if tokens > (rate := reserved_rate(caller)).limit or caller.tenant.owes_more_than_its_usage:
            return None
        link = self._shards.of(caller.tenant.id)
        hold = Hold(id=f"{request_id}/reserved", admitted_ms=link.now_ms(), tokens=tokens, token_rates=[rate])
        verdict = await _ask_up_to_date(link, op.Admit(hold, tokens))
        return Reservation(link, hold) if verdict.decision == "granted" else None

    async def claim(self, request_id: str, tenant_id: str, name: str) -> bool:
        """Takes a tenant's `name` for one request, unless another has it: a slot with a limit of one."""
        link, slot = self._shards.of(tenant_id), op.Quota(f"claim:{tenant_id}:{name}", 1)
        hold = Hold(id=_claim_id(request_id), admitted_ms=link.now_ms(), slots=[slot])
        return (await _ask(link, op.Admit(hold, 0))).decision == "granted"

    async def unclaim(self, request_id: str, tenant_id: str) -> None:
        (link := self._shards.of(tenant_id)).send(op.Release(_claim_id(request_id)))
        await link.flush()

    def note_posted(self, postings: Sequence[Posting], spending: Spending, were_spooled: bool) -> None:
        """Raises the store's totals, and frees what spooled records held after their permits had ended."""
        for link, own in self._by_shard(postings, spending).items():
            link.send(raise_to(own, self._catalog.budget_policies))
        for posting in postings if were_spooled else ():
            (link := self._shards.of(posting.record.tenant_id)).send(op.Release(posting.record.id))
            if posting.receipt:
                link.send(op.Release(_claim_id(posting.record.id)))

    def _by_shard(self, postings: Sequence[Posting], spending: Spending) -> dict[AdmissionClient, Spending]:
        if len(self._shards.links) == 1:
            return {self._shards.links[0]: spending}
        tenants = {posting.record.key_id: posting.record.tenant_id for posting in postings}

        def tenant_of(total: AnyTotal) -> str:
            return (
                tenants.get(total.owner_id, total.owner_id) if isinstance(total, Total) else total.tenant_id
            )

        divided = self._shards.divide(spending, tenant_of)
        return {link: {total: spending[total] for total in totals} for link, totals in divided.items()}


async def _ask_up_to_date(link: AdmissionClient, admission: op.Admit) -> Verdict:
    verdict = await _ask(link, admission)
    if verdict.decision == "refused" and link.is_behind and await link.flush():
        return await _ask(link, admission)
    return verdict


async def _ask(link: AdmissionClient, admission: op.Admit) -> Verdict:
    verdict = await link.ask(admission, _PAUSES_TO_ADMIT)
    if verdict.decision == "closed":
        raise refusals.limits_unavailable()
    return verdict


def _claim_id(request_id: str) -> str:
    return f"{request_id}/claim"
