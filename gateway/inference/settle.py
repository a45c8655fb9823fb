"""From what the backend did to what the tenant pays: one priced record for a request, made durable."""

from dataclasses import dataclass
from datetime import datetime

import structlog
from msgspec import UNSET
from msgspec.structs import replace

from saltgate.billing.caching.schemas import CacheMiss, CacheReport
from saltgate.billing.core.clock import Clock
from saltgate.billing.core.errors import StoreError
from saltgate.billing.metering.recorder import UsageRecorder
from saltgate.billing.metering.schemas import Posting, RecordStatus, Speculation, Timings, Trace, UsageRecord
from saltgate.billing.metering.transcripts import TranscriptRecorder
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.usage import Usage
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.admission.terms import RequestTerms
from saltgate.gateway.backends.interface import BackendUsage
from saltgate.gateway.errors import ApiError, database_unavailable
from saltgate.gateway.inference.idempotency import IdempotencyClaim
from saltgate.gateway.inference.permit import Permit
from saltgate.gateway.inference.reply import Reply
from saltgate.gateway.inference.transcripts import sampling_of, transcript_of
from saltgate.gateway.leases.charge import BilledPrompt

_NO_LEASES = CacheMiss("declined", "This model sells no cache leases, so nothing was written.")

_log = structlog.get_logger()


@dataclass(frozen=True)
class Settlement:
    recorder: UsageRecorder
    transcripts: TranscriptRecorder
    catalog: Catalog
    grace_seconds: float
    clock: Clock

    def can_bill(self) -> bool:
        """Whether usage can be recorded: by the database, or for a grace period by the spool."""
        recorder = self.recorder
        out_of_touch = max(self.catalog.age_seconds, recorder.database_outage.seconds)
        return self.catalog.is_loaded and out_of_touch <= self.grace_seconds and not recorder.spool_outage

    def needs_outputs(self, permit: Permit, claim: IdempotencyClaim | None) -> bool:
        """Whether the reply is to keep all its outputs until it is settled."""
        return claim is not None or _is_transcribed(permit)

    async def settle(
        self, permit: Permit, reply: Reply, claim: IdempotencyClaim | None, timings: Timings
    ) -> tuple[UsageRecord, ApiError | None]:
        """Records a request whose jobs have all ended. Returns the record, and any error for the client."""
        usages, error = permit.usages, permit.error
        if reply.is_withdrawn and any(usage.aborted for usage in usages.values()):
            usages = {number: usage for number, usage in usages.items() if not usage.aborted}
            error = error or ApiError(503, "withdrawn", "The request was stopped, and costs nothing.")
        billed = [permit.bill(number, usage) for number, usage in usages.items()]
        record = usage_record(permit.terms, list(usages.values()), billed, error, timings, self.clock())
        record = replace(
            record,
            finish_reasons=list(dict.fromkeys(reply.finish_reasons)),
            sampling=sampling_of(permit.request),
            member=permit.attempts[-1].member if permit.attempts else None,
            trace=Trace(permit.requested_model, permit.attempts),
            end_user=permit.request.attribution.end_user,
            tags=list(permit.request.attribution.tags) or UNSET,
        )
        if (
            not permit.leases
            and record.cache
            and permit.request.caching.first_lease_param(permit.request.prompts)
        ):
            record = replace(record, cache=replace(record.cache, miss=_NO_LEASES))
        receipt = claim.receipt(record, reply) if claim else None
        posting = Posting(record, receipt, [one.posting for one in billed if one.posting])

        hold = permit.funding.hold
        hold.count_all(record)
        try:
            is_posted = await self.recorder.record(posting)
        except StoreError as cause:
            _log.error("request not billed", id=record.id, cost=str(record.cost), cause=str(cause))
            return record.waived(), database_unavailable()
        finally:
            self._transcribe(record, permit, reply)
        await hold.settle(record, is_posted=is_posted)
        if claim and receipt and not is_posted:
            claim.keep_until_replayed()
        if not (error or reply.is_complete):
            error = ApiError(499, "cancelled", "The request was cancelled.")
        return record, error

    def _transcribe(self, record: UsageRecord, permit: Permit, reply: Reply) -> None:
        if reply.outputs is None or not _is_transcribed(permit):
            return
        try:
            self.transcripts.add(transcript_of(record, permit.request, reply.outputs))
        except Exception as error:  # noqa: BLE001  (the request is billed, and the message may quote it)
            _log.error("making a transcript failed", id=record.id, cause=type(error).__name__)


def _is_transcribed(permit: Permit) -> bool:
    return permit.terms.caller.tenant.transcript_hours is not None


def usage_record(
    terms: RequestTerms,
    usages: list[BackendUsage],
    billed: list[BilledPrompt],
    error: ApiError | None,
    timings: Timings,
    now: datetime,
) -> UsageRecord:
    """Prices a request. `usages` and `billed` have an entry for each prompt that did not fail."""
    status: RecordStatus = "cancelled" if any(usage.aborted for usage in usages) else "completed"
    if error:
        status, usages, billed = "failed", [], []  # our fault, so it costs nothing
    tokens = sum((one.tokens for one in billed), Tokens())
    return UsageRecord(
        id=terms.request_id,
        tenant_id=terms.caller.tenant.id,
        key_id=terms.caller.key.id,
        model=terms.price.model,
        route=terms.route,
        status=status,
        tier=terms.tier,
        tokens=tokens,
        estimated=any(usage.estimated for usage in usages),
        price_id=terms.price.id,
        cost=terms.price.rates(terms.tier).cost(Usage.of(tokens)),
        currency=terms.price.currency,
        created_at=terms.admitted_at,
        finished_at=now,
        error=error.code if error else None,
        timings=timings,
        cache=None if error else _cache_report(tokens, billed),
        speculation=Speculation(
            sum(one.speculation.drafted for one in usages),
            sum(one.speculation.accepted for one in usages),
        ),
    )


def _cache_report(tokens: Tokens, billed: list[BilledPrompt]) -> CacheReport:
    """One report for all prompts together, with the first miss. An upstream tells only what it read."""
    reports = [one.report for one in billed if one.report]
    if not reports:
        return CacheReport(tokens.cache_read, tokens.cache_read)
    return CacheReport(
        sum(report.reused_tokens for report in reports),
        sum(report.matched_tokens for report in reports),
        tokens.cache_write,
        next((report.miss for report in reports if report.miss), None),
    )
