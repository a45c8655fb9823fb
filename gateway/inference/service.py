import asyncio
from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from billing.accounts.schemas import Caller
from billing.catalog import Catalog
from billing.ids import new_id
from billing.prices.schemas import Price
from billing.store.database import Database
from gateway.admission.reservation import Reservation
from gateway.backends.interface import Backend, Conversation, Job, Rendered
from gateway.errors import ApiError, database_unavailable, invalid
from gateway.inference import tiers
from gateway.inference.funding import Funding
from gateway.inference.grammars import GrammarTrials
from gateway.inference.idempotency import IdempotencyKey, still_running
from gateway.inference.leasing import Leasing
from gateway.inference.reply import Reply
from gateway.inference.request import InferenceRequest, Origin
from gateway.inference.run import Bookkeeping, Run
from gateway.inference.settlement import Admission
from gateway.telemetry.observation import Observation, Observer, Operation


class Inference:
    def __init__(
        self,
        backends: Mapping[str, Backend],
        aliases: Mapping[str, str],
        catalog: Catalog,
        database: Database,
        books: Bookkeeping,
        leasing: Leasing,
        observer: Observer,
        grace_seconds: float,
    ) -> None:
        self._backends = backends
        self._aliases = aliases
        self._catalog = catalog
        self._database = database
        self._books = books
        self._leasing = leasing
        self._observer = observer
        self._grace_seconds = grace_seconds
        self.grammar_trials = GrammarTrials()
        self._running: dict[asyncio.Task[None], Run] = {}

    @property
    def running_count(self) -> int:
        return len(self._running)

    @property
    def can_bill(self) -> bool:
        """Without the database, only for the grace period, and only while the spool takes records."""
        recorder = self._books.recorder
        out_of_touch = max(self._catalog.age_seconds, recorder.database_outage.seconds)
        return self._catalog.is_loaded and out_of_touch <= self._grace_seconds and not recorder.spool_outage

    def prices_for(self, caller: Caller) -> dict[str, Price]:
        """By model, for those that the caller can use: they are allowed, and have a price."""
        now = self._books.clock()
        allowed = filter(caller.may_use, self._backends)
        return {
            name: price
            for name in allowed
            if (price := self._catalog.prices.in_force(name, caller.tenant, now))
        }

    def unknown_model(self, caller: Caller, name: str) -> ApiError:
        offered = ", ".join(self.prices_for(caller)) or "none"
        message = f"The model {name[:200]!r} does not exist. Available models: {offered}."
        return ApiError(404, "model_not_found", message, param="model")

    async def start(self, origin: Origin, request: InferenceRequest) -> Reply:
        """Raises if the request is refused, which leaves no record. An admitted one always leaves one."""
        asked_for = request.model
        request = replace(request, model=self._served_name(origin.caller, asked_for))
        operation: Operation = "chat" if isinstance(request.prompts[0], Conversation) else "text_completion"
        observation = Observation(self._observer, operation, request.model, origin.trace_headers)
        observation.describe(origin.caller, request.sampling)
        try:
            self._check_allowed(origin.caller, request.model)
            request = _in_a_batch(request) if origin.is_batch else request
            if origin.idempotency_key is None:
                return await self._run(origin.caller, request, observation)
            # As it was sent, so that a retry gets its reply even after its alias has moved.
            as_sent = replace(request, model=asked_for)
            key = IdempotencyKey.of(origin.caller.tenant.id, origin.idempotency_key, as_sent)
            return await self._run_once(origin, request, observation, key)
        except Exception as error:
            observation.end_unrecorded(error.code if isinstance(error, ApiError) else type(error).__name__)
            raise

    async def count_tokens(self, caller: Caller, model: str, prompt: Conversation) -> int:
        """The prompt tokens that a request would be billed for. This is free, and leaves no record."""
        model = self._served_name(caller, model)
        self._check_allowed(caller, model)
        return await self._backends[model].count_tokens(prompt)

    async def cancel_and_settle(self) -> None:
        for run in self._running.values():
            run.cancel()
        if self._running:
            await asyncio.wait(self._running)

    async def _run_once(
        self, origin: Origin, request: InferenceRequest, observation: Observation, key: IdempotencyKey
    ) -> Reply:
        request_id, admitter = new_id("req", self._books.clock()), self._books.admitter
        # The claim comes first: whoever has it and then finds no receipt knows that nobody else will run.
        has_claim = await admitter.claim(request_id, key.claim_name)
        try:
            if self._catalog.is_out_of_touch:
                raise database_unavailable()
            if not (reply := await key.earlier_reply(self._database)):
                if not has_claim:
                    raise still_running()
                if origin.objection:
                    raise origin.objection
                reply = await self._run(origin.caller, request, observation, request_id, key)
                has_claim = False  # the run has taken it over
                return reply
        finally:
            if has_claim:
                await admitter.unclaim(request_id)
        observation.end_unrecorded(None)
        return reply

    async def _run(
        self,
        caller: Caller,
        request: InferenceRequest,
        observation: Observation,
        request_id: str | None = None,
        key: IdempotencyKey | None = None,
    ) -> Reply:
        backend = self._backends[request.model]
        request, prompts = await _render(request, backend)
        grammar = await self.grammar_trials.choose(caller.tenant.id, prompts[0].grammars)
        backend.check_available()
        admission = self._admission(caller, request, request_id)
        salt = self._catalog.cache_salt(caller.tenant, request.caching.salt, request.caching.key)
        if reservation := await self._reservation(admission, request, prompts):
            admission = replace(admission, tier="reserved")
        try:
            leased = await self._leasing.prepare(admission, request, prompts, salt)
            funding = await Funding.secure(
                self._books.admitter, admission, request, backend, prompts, leased, salt
            )
        except BaseException:
            if reservation:
                reservation.release()
            raise
        funding.ticket.reservation = reservation
        standing = tiers.standing_of(
            caller.tenant, admission.tier, buys_leases=bool(request.first_cache_param)
        )
        trace_headers = observation.headers_to_pass_on()
        terms = request.sampling, salt, funding.first_allowance, funding.affordable_tokens, trace_headers
        jobs = [
            Job(
                f"{admission.request_id}/{index}",
                prompt,
                *terms,
                grammar,
                standing=standing,
                tier=admission.tier,
            )
            for index, prompt in enumerate(prompts)
        ]
        run = Run(admission, funding, request.choice_count, key, observation)
        settling = run.start(backend, jobs, leased, self._books)
        self._running[settling] = run
        settling.add_done_callback(self._running.pop)
        return run.reply

    async def _reservation(
        self, admission: Admission, request: InferenceRequest, prompts: list[Rendered]
    ) -> Reservation | None:
        """For the most that it can come to, since the tier cannot change once the reply has begun."""
        sampling, context = request.sampling, self._backends[request.model].max_model_len
        if request.tier not in tiers.MAY_BE_RESERVED or not (sampling.max_tokens or context):
            return None
        tokens = sum(
            one.tokens + sampling.n * (sampling.max_tokens or max((context or 0) - one.tokens, 1))
            for one in prompts
        )
        return await self._books.admitter.reserve(admission.request_id, admission.caller, tokens)

    def _served_name(self, caller: Caller, name: str) -> str:
        """Nothing past this knows an alias: limits, prices, leases and records have the served name."""
        if (served := self._aliases.get(name, name)) not in self._backends:
            raise self.unknown_model(caller, name)
        return served

    def _check_allowed(self, caller: Caller, model: str) -> None:
        if not caller.may_use(model):
            owner = "key" if caller.tenant.limits.allows(model) else "tenant"
            allowed = ", ".join(self.prices_for(caller)) or "none"
            message = f"This {owner} may not use the model {model!r}. Available models: {allowed}."
            raise ApiError(403, "model_not_allowed", message, param="model")

    def _admission(self, caller: Caller, request: InferenceRequest, request_id: str | None) -> Admission:
        if not self.can_bill:
            raise database_unavailable()
        now = self._books.clock()
        price = self._catalog.prices.in_force(request.model, caller.tenant, now)
        if price is None:
            message = (
                f"The model {request.model!r} has no price in {caller.tenant.currency}; "
                "ask the operator to set one."
            )
            raise ApiError(403, "model_not_priced", message, param="model")
        tier = "default" if request.tier == "auto" else request.tier
        if price.tier_multipliers.of(tier) is None:
            message = f"The {tier} tier is not on sale for the model {request.model!r}."
            raise ApiError(400, "tier_not_offered", message, param="service_tier")
        return Admission(request_id or new_id("req", now), request.route, caller, price, now, tier)


def _in_a_batch(request: InferenceRequest) -> InferenceRequest:
    """It gets no implicit breakpoint, since a write would cost more than the input that it replaces."""
    if request.tier not in ("auto", "default"):
        raise invalid("service_tier", "A batch has a tier of its own; leave 'service_tier' out.")
    return replace(request, tier="batch", caching=replace(request.caching, implicit=False))


async def _render(request: InferenceRequest, backend: Backend) -> tuple[InferenceRequest, list[Rendered]]:
    """With the request as it fits the model."""
    sampling, context = request.sampling, backend.max_model_len
    if not (request.fits_context and sampling.max_tokens and context):
        return request, await backend.render(request.prompts, sampling)
    [prompt] = await backend.render(request.prompts, structs.replace(sampling, max_tokens=None))
    room = context - prompt.tokens
    if prompt.is_exact and max(sampling.min_tokens, 1) <= room < sampling.max_tokens:
        request = replace(request, sampling=structs.replace(sampling, max_tokens=room))
    return request, [prompt]
