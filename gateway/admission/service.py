from collections.abc import Sequence
from datetime import datetime

from msgspec.structs import replace

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.metering.schemas import Posting
from saltgate.billing.metering.spending import Spending
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission import refusals
from saltgate.gateway.admission.client import AdmissionClient
from saltgate.gateway.admission.counters import Counters, is_credit, raise_to, reserved_rate, running_name
from saltgate.gateway.admission.expiry import PromotionExpiry
from saltgate.gateway.admission.hold import ActiveHold, Demand
from saltgate.gateway.admission.operations import Hold, Verdict
from saltgate.gateway.admission.reservation import Reservation

_PAUSES_TO_ADMIT = (0.05, 0.1, 0.2)  # rebuilding the store takes a moment, which a new request sits out


class Limiter:
    """Checks requests against rates, slots and money in the admission store, and takes what they need."""

    def __init__(self, link: AdmissionClient, catalog: Catalog) -> None:
        self._link = link
        self._catalog = catalog
        self._expiry = PromotionExpiry(catalog)
        self._counters: dict[str, Counters] = {}  # by key

    async def admit(self, request_id: str, caller: Caller, at: datetime, demand: Demand) -> ActiveHold:
        """Checks all limits in one step. A refusal raises `ApiError`, and has used up none of them."""
        caller = await self._expiry.applied_to(caller, at)
        own, month = self._counters.get(caller.key.id), self._catalog.calendar.month_of(at)
        if own is None or not own.are_for(caller, month):
            own = self._counters[caller.key.id] = Counters.of(caller, month)
        hold = own.hold(request_id, at, demand.amount, demand.prompt_tokens + demand.output_tokens)
        if demand.tier == "batch":  # it takes no rate or slot from those who wait for a reply
            hold = replace(hold, slots=[own.running], request_rates=[], token_rates=[])
        if not demand.amount:  # it fits any cap, but reserved tokens are not for a tenant that owes their fee
            hold = replace(
                hold, caps=[cap for cap in own.caps if demand.tier == "reserved" and is_credit(cap.name)]
            )
        verdict = await self._ask_up_to_date(op.Admit(hold, demand.tokens_needed))
        if verdict.decision != "granted":
            raise refusals.refusal(hold, verdict, demand.tokens_needed, month)
        return ActiveHold(self._link, self._catalog, own, hold, verdict, demand)

    async def is_running(self, tenant_id: str, month: str) -> bool:
        """Whether any worker has yet to post a request that was admitted in that month, or may have."""
        none_allowed = op.Quota(running_name(tenant_id, month), 0)  # so the store takes nothing, and tells
        probe = Hold(id="probe", admitted_ms=self._link.now_ms(), slots=[none_allowed])
        verdict = await self._link.ask(op.Admit(probe, 0), ())
        return verdict.decision == "closed" or any(verdict.running)

    async def reserve(self, request_id: str, caller: Caller, tokens: int) -> Reservation | None:
        """Takes so many of the tenant's reserved tokens for this minute, if they are left."""
        if tokens > (rate := reserved_rate(caller)).limit or caller.tenant.owes_more_than_its_usage:
            return None
        hold = Hold(
            id=f"{request_id}/reserved", admitted_ms=self._link.now_ms(), tokens=tokens, token_rates=[rate]
        )
        verdict = await self._ask_up_to_date(op.Admit(hold, tokens))
        return Reservation(self._link, hold) if verdict.decision == "granted" else None

    async def claim(self, request_id: str, name: str) -> bool:
        """Takes `name` for one request, unless another has it. It is a slot with a limit of one."""
        hold = Hold(
            id=_claim_id(request_id), admitted_ms=self._link.now_ms(), slots=[op.Quota(f"claim:{name}", 1)]
        )
        return (await self._ask(op.Admit(hold, 0))).decision == "granted"

    async def unclaim(self, request_id: str) -> None:
        self._link.send(op.Release(_claim_id(request_id)))
        await self._link.flush()

    def note_posted(self, postings: Sequence[Posting], spending: Spending, were_spooled: bool) -> None:
        """Raises the store's totals, and frees what spooled records held after their permits had ended."""
        self._link.send(raise_to(spending))
        for posting in postings if were_spooled else ():
            self._link.send(op.Release(posting.record.id))
            if posting.receipt:
                self._link.send(op.Release(_claim_id(posting.record.id)))

    async def _ask_up_to_date(self, admission: op.Admit) -> Verdict:
        verdict = await self._ask(admission)
        if verdict.decision != "granted" and self._link.is_behind and await self._link.flush():
            return await self._ask(admission)
        return verdict

    async def _ask(self, admission: op.Admit) -> Verdict:
        verdict = await self._link.ask(admission, _PAUSES_TO_ADMIT)
        if verdict.decision == "closed":
            raise refusals.limits_unavailable()
        return verdict


def _claim_id(request_id: str) -> str:
    return f"{request_id}/claim"
