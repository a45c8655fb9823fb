"""All that an admitted request holds, and what has been done for it."""

from dataclasses import dataclass, field
from typing import Self

from msgspec.structs import replace

from saltgate.billing.metering.schemas import Attempt
from saltgate.billing.prices.tokens import Tokens
from saltgate.gateway.admission.terms import RequestTerms
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.interface import BackendUsage, Job, JobEvent, JobOutput, JobStarted
from saltgate.gateway.errors import ApiError
from saltgate.gateway.inference import tiers
from saltgate.gateway.inference.funding import Funding
from saltgate.gateway.inference.reply import Reply
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.leases.charge import BilledPrompt
from saltgate.gateway.leases.service import Claim
from saltgate.gateway.models.target import Target


@dataclass
class Permit:
    """An admitted request: its terms, what it holds, and what its jobs have done at its present `target`.

    The end of its `async with` block releases what it holds.

    `funding` has its hold on money, rates and slots. `leases` has a claim for each prompt, or none if the
    model sells no leases. `usages` are by the job's number, and `error` is that of the first job to fail.
    `prompt_tokens` are those of the started jobs by class, or `None` if an upstream tells only at the end.
    """

    terms: RequestTerms
    request: InferenceRequest
    target: Target
    salt: bytes
    funding: Funding
    leases: list[Claim]
    requested_model: str | None = None
    attempts: list[Attempt] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._begin_attempt()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if reservation := self.funding.hold.reservation:
            reservation.release()
        self.control.abort()
        for lease in self.leases:
            lease.release()
        await self.funding.hold.release()

    def _begin_attempt(self) -> None:
        self.control = JobControl(self.funding.first_allowance)
        self.usages: dict[int, BackendUsage] = {}
        self.error: ApiError | None = None
        self.upstream_id: str | None = None
        self.prompt_tokens: Tokens | None = Tokens()
        self._started_count = 0

    @property
    def have_all_started(self) -> bool:
        return self._started_count == len(self.target.prompts)

    def begin_again(
        self,
        terms: RequestTerms,
        request: InferenceRequest,
        target: Target,
        funding: Funding,
        leases: list[Claim],
    ) -> None:
        """Forgets what the last member did, which is never billed."""
        self.terms, self.request, self.target, self.funding, self.leases = (
            terms,
            request,
            target,
            funding,
            leases,
        )
        self._begin_attempt()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.control.abort()

    def jobs(self, trace_headers: dict[str, str]) -> list[Job]:
        terms, buys_leases = self.terms, bool(self.request.caching.first_lease_param(self.request.prompts))
        scheduling = tiers.scheduling_of(terms.caller.tenant, terms.tier, buys_leases=buys_leases)
        grammar = self.target.grammar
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
                passed_fields=self.target.passed_fields,
                omissions=self.request.omissions,
                fits_context=self.request.fits_context,
                scheduling=scheduling,
                tier=terms.tier,
            )
            for number, prompt in enumerate(self.target.prompts)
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
            case JobStarted(reused, upstream_id):
                self._started_count += 1
                self.upstream_id = self.upstream_id or upstream_id
                own = lease.prompt_started(reused) if lease else None
                if reused is None or self.prompt_tokens is None:
                    self.prompt_tokens = None
                    return
                self.prompt_tokens += own or Tokens(job.rendered.tokens - reused, reused)
                if self.have_all_started:
                    self.funding.hold.count_prompt(self.prompt_tokens.rate_limited)
            case BackendUsage():
                self.usages[job.number] = event
                # A whole prompt is billed with its writes, even if the client left before any output.
                if lease and event.reused_tokens + event.computed_tokens == job.rendered.tokens:
                    lease.prompt_computed()
            case ApiError():
                self.fail(event)
        if lease and isinstance(event, BackendUsage | ApiError):
            lease.release()  # others that wait to write its prefix need not wait for the settlement too
