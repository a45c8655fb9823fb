from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from billing.accounts.schemas import Caller
from billing.amounts import Amount
from billing.catalog import Catalog
from billing.metering.schemas import Posting
from billing.metering.spending import Spending, month_of
from gateway.admission import operations as op
from gateway.admission import refusals
from gateway.admission.counters import Counters, raise_to, reserved_rate
from gateway.admission.link import Link
from gateway.admission.operations import Hold, Verdict
from gateway.admission.reservation import Reservation
from gateway.admission.ticket import Ticket

_PAUSES_TO_ADMIT = (0.05, 0.1, 0.2)  # rebuilding the store takes a moment, which a new request sits out


@dataclass(frozen=True)
class Demand:
    """`amount` and `tokens` are held. Of the token rates, only `tokens_needed` must be free.

    A batch's line counts in budgets alone, so that it takes no rate or slot from those who wait for a reply.
    """

    amount: Amount
    tokens: int
    tokens_needed: int
    is_batch: bool = False


class Admitter:
    def __init__(self, link: Link, catalog: Catalog) -> None:
        self._link = link
        self._catalog = catalog
        self._counters: dict[str, Counters] = {}  # by key

    async def admit(self, request_id: str, caller: Caller, at: datetime, demand: Demand) -> Ticket:
        """All limits in one step. A refusal raises `ApiError`, and has used up none of them."""
        own, month = self._counters.get(caller.key.id), month_of(at)
        if own is None or not own.are_for(caller, month):
            own = self._counters[caller.key.id] = Counters.of(caller, month)
        hold = own.hold(request_id, at, demand.amount, demand.tokens)
        if demand.is_batch:
            hold = replace(hold, slots=[], request_rates=[], token_rates=[])
        verdict = await self._ask_up_to_date(op.Admit(hold, demand.tokens_needed))
        if verdict.decision != "granted":
            raise refusals.refusal(hold, verdict, demand.tokens_needed)
        return Ticket(self._link, self._catalog, own, hold, verdict)

    async def reserve(self, request_id: str, caller: Caller, tokens: int) -> Reservation | None:
        """`None` unless so many are left of the tenant's reserved tokens for this minute."""
        if tokens > (rate := reserved_rate(caller)).limit:
            return None
        hold = Hold(
            id=f"{request_id}/reserved", admitted_ms=self._link.now_ms(), tokens=tokens, token_rates=[rate]
        )
        verdict = await self._ask_up_to_date(op.Admit(hold, tokens))
        return Reservation(self._link, hold) if verdict.decision == "granted" else None

    async def claim(self, request_id: str, name: str) -> bool:
        """Take `name` for one request, unless another has it. It is a slot with a limit of one."""
        hold = Hold(
            id=_claim_id(request_id), admitted_ms=self._link.now_ms(), slots=[op.Quota(f"claim:{name}", 1)]
        )
        return (await self._ask(op.Admit(hold, 0))).decision == "granted"

    async def unclaim(self, request_id: str) -> None:
        self._link.send(op.Release(_claim_id(request_id)))
        await self._link.flush()

    def release_posted(self, postings: Sequence[Posting], spending: Spending) -> None:
        self._link.send(raise_to(spending))
        for posting in postings:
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
