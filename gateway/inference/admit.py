"""Admits a request. All that it then holds belongs to one `Permit`, and is released when its block ends."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.core.clock import Clock
from saltgate.billing.core.ids import new_id
from saltgate.billing.metering.schemas import Attempt
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.workers.catalog import Catalog
from saltgate.engine.grammar.source import Grammar
from saltgate.engine.text.chat import Json
from saltgate.gateway.admission.reservation import Reservation
from saltgate.gateway.admission.service import Limiter
from saltgate.gateway.admission.terms import RequestTerms
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.interface import BackendUsage, Job, JobEvent, JobOutput, JobStarted, Rendered
from saltgate.gateway.callers import check_standing
from saltgate.gateway.errors import ApiError, database_unavailable
from saltgate.gateway.fairness import requester
from saltgate.gateway.inference import tiers
from saltgate.gateway.inference.funding import Funding
from saltgate.gateway.inference.idempotency import IdempotencyClaim
from saltgate.gateway.inference.models import ModelRegistry
from saltgate.gateway.inference.reply import Reply
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.leases.charge import BilledPrompt
from saltgate.gateway.leases.claim import LeaseClaim
from saltgate.gateway.leases.service import Leasing


@dataclass
class Permit:
    """An admitted request: its terms, what it holds, and what its jobs have done.

    `funding` has its hold on money, rates and slots. `leases` has a claim for each prompt, or none if the
    model sells no leases. `usages` are by the job's number, and `error` is that of the first job to fail.
    `prompt_tokens` are those of the started jobs by class, or `None` if an upstream tells only at the end.
    """

    terms: RequestTerms
    request: InferenceRequest
    prompts: list[Rendered]
    salt: bytes
    funding: Funding
    leases: list[LeaseClaim]
    control: JobControl
    usages: dict[int, BackendUsage] = field(default_factory=dict)
    error: ApiError | None = None
    prompt_tokens: Tokens | None = field(default_factory=Tokens)
    requested_model: str | None = None
    attempts: list[Attempt] = field(default_factory=list)
    _started_count: int = 0

    @property
    def have_all_started(self) -> bool:
        return self._started_count == len(self.prompts)

    def jobs(self, grammar: Grammar | None, passed_fields: Json, trace_headers: dict[str, str]) -> list[Job]:
        terms, buys_leases = self.terms, bool(self.request.caching.first_lease_param(self.request.prompts))
        scheduling = tiers.scheduling_of(terms.caller.tenant, terms.tier, buys_leases=buys_leases)
        return [
            Job(
                request_id=terms.request_id,
                number=number,
                rendered=prompt,
                sampling=self.request.sampling,
                salt=self.salt,
                control=self.control,
                affordable_tokens=self.funding.affordable_tokens,
                trace_headers=trace_headers,
                grammar=grammar.source if grammar else None,
                passed_fields=passed_fields,
                omissions=self.request.omissions,
                fits_context=self.request.fits_context,
                scheduling=scheduling,
                tier=terms.tier,
            )
            for number, prompt in enumerate(self.prompts)
        ]

    def new_reply(self, *, keeps_outputs: bool) -> Reply:
        terms = self.terms
        return Reply(
            terms.request_id,
            terms.price.model,
            terms.admitted_at,
            self.request.choice_count,
            tier=terms.tier,
            rates=self.funding.hold.rates,
            control=self.control,
            outputs=[] if keeps_outputs else None,
            omissions=self.request.omissions,
        )

    async def with_leases(self, job: Job) -> Job:
        """The job with the blocks that the engine is to keep, once no other request is writing those."""
        if not self.leases:
            return job
        retention = await self.control.unless_aborted(lambda: self.leases[job.number].acquire(job.id))
        return replace(job, retention=retention)

    def bill(self, number: int, usage: BackendUsage) -> BilledPrompt:
        return self.leases[number].bill(usage) if self.leases else BilledPrompt.as_reported(usage)

    def account_for(self, job: Job, event: JobEvent | ApiError) -> None:
        lease = self.leases[job.number] if self.leases else None
        match event:
            case JobOutput() if lease:
                lease.prompt_computed()
            case JobStarted(reused):
                self._started_count += 1
                if reused is None or self.prompt_tokens is None:
                    self.prompt_tokens = None
                    return
                fresh = job.rendered.tokens - reused
                own = lease.prompt_started(reused) if lease else Tokens(fresh, reused)
                self.prompt_tokens += own
                if self.have_all_started:
                    self.funding.hold.count_prompt(self.prompt_tokens.rate_limited)
            case BackendUsage():
                self.usages[job.number] = event
            case ApiError():
                self.error = self.error or event
                self.control.abort()
        if lease and isinstance(event, BackendUsage | ApiError):
            lease.release()  # others that wait to write its prefix need not wait for the settlement too


@dataclass(frozen=True)
class Admission:
    models: ModelRegistry
    catalog: Catalog
    limiter: Limiter
    leasing: Leasing
    can_bill: Callable[[], bool]
    clock: Clock

    @asynccontextmanager
    async def admit(
        self,
        caller: Caller,
        request: InferenceRequest,
        prompts: list[Rendered],
        claim: IdempotencyClaim | None,
    ) -> AsyncIterator[Permit]:
        """Takes all that the request needs, or raises and keeps nothing."""
        backend = self.models.backends[request.model]
        backend.check_available()
        terms = self._terms(caller, request, claim)
        salt = self.catalog.cache_salt(terms.caller.tenant, request.caching.salt, request.caching.key)
        reservation, permit = await self._reserve(terms, request, prompts), None
        try:
            terms = replace(terms, tier="reserved") if reservation else terms
            leases = await self.leasing.claims(terms, request.caching, request.prompts, prompts, salt)
            funding = await Funding.secure(self.limiter, terms, request, backend, prompts, leases, salt)
            funding.hold.reservation = reservation
            permit = Permit(
                terms, request, prompts, salt, funding, leases, JobControl(funding.first_allowance)
            )
            requester.current().exempt()  # its time is paid for from here on
            yield permit
        finally:
            if reservation:
                reservation.release()
            if permit:
                permit.control.abort()
                for lease in permit.leases:
                    lease.release()
                await permit.funding.hold.release()

    def _terms(
        self, caller: Caller, request: InferenceRequest, claim: IdempotencyClaim | None
    ) -> RequestTerms:
        # Its key may have ended, or its limits changed, while the request waited for its turns.
        caller, now = self.catalog.latest(caller), self.clock()
        check_standing(caller, now)
        self.models.check_allowed(caller, request.model)
        if not self.can_bill():
            raise database_unavailable()
        tier = "default" if request.tier == "auto" else request.tier
        price = self.models.price_at(now, caller, request.model, tier)
        request_id = claim.request_id if claim else new_id("req", now)
        return RequestTerms(request_id, request.route, caller, price, now, tier)

    async def _reserve(
        self, terms: RequestTerms, request: InferenceRequest, prompts: list[Rendered]
    ) -> Reservation | None:
        """Takes reserved tokens for the longest possible reply, since its tier cannot change halfway."""
        sampling, context = request.sampling, self.models.backends[request.model].max_model_len
        if request.tier not in tiers.MAY_BE_RESERVED or not (
            (most := sampling.max_tokens) is not None or context
        ):
            return None
        tokens = sum(
            one.tokens + sampling.n * (max((context or 0) - one.tokens, 1) if most is None else most)
            for one in prompts
        )
        return await self.limiter.reserve(terms.request_id, terms.caller, tokens)
