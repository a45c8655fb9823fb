from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from billing.accounts.schemas import Caller
from billing.amounts import Amount
from billing.catalog import Catalog
from billing.metering.schemas import Posting
from billing.metering.spending import Spending, month_of
from gateway.admission import operations as op
from gateway.admission import refusals
from gateway.admission.counters import Counters, raise_to
from gateway.admission.link import Link
from gateway.admission.operations import Hold, Verdict
from gateway.admission.ticket import Ticket

_PAUSES_TO_ADMIT = (0.05, 0.1, 0.2)  # rebuilding the store takes a moment, which a new request sits out


@dataclass(frozen=True)
class Demand:
    """`amount` and `tokens` are held. Of the token rates, only `tokens_needed` must be free."""

    amount: Amount
    tokens: int
    tokens_needed: int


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
        verdict = await self._ask(op.Admit(hold, demand.tokens_needed))
        if verdict.decision != "granted" and self._link.is_behind and await self._link.flush():
            verdict = await self._ask(op.Admit(hold, demand.tokens_needed))
        if verdict.decision != "granted":
            raise refusals.refusal(hold, verdict, demand.tokens_needed)
        return Ticket(self._link, self._catalog, own, hold, verdict)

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

    async def _ask(self, admission: op.Admit) -> Verdict:
        verdict = await self._link.ask(admission, _PAUSES_TO_ADMIT)
        if verdict.decision == "closed":
            raise refusals.limits_unavailable()
        return verdict


def _claim_id(request_id: str) -> str:
    return f"{request_id}/claim"
