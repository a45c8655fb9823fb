"""Admits a request. All that it then holds belongs to one `Permit`, and is released when its block ends."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.core.clock import Clock
from saltgate.billing.core.ids import new_id
from saltgate.billing.prices.schemas import Price
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.admission.reservation import Reservation
from saltgate.gateway.admission.service import Limiter
from saltgate.gateway.admission.terms import RequestTerms
from saltgate.gateway.callers import check_standing
from saltgate.gateway.errors import ApiError, database_unavailable
from saltgate.gateway.fairness import requester
from saltgate.gateway.inference import tiers
from saltgate.gateway.inference.funding import Funding
from saltgate.gateway.inference.idempotency import IdempotencyClaim
from saltgate.gateway.inference.permit import Permit
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.leases.service import Leasing
from saltgate.gateway.models.model import ServedModel
from saltgate.gateway.models.registry import ModelRegistry
from saltgate.gateway.models.target import Target


@dataclass(frozen=True)
class Admission:
    models: ModelRegistry
    catalog: Catalog
    limiter: Limiter
    leasing: Leasing
    can_bill: Callable[[], bool]
    clock: Clock

    async def admit(
        self, caller: Caller, request: InferenceRequest, target: Target, claim: IdempotencyClaim | None
    ) -> Permit:
        """Takes all that the request needs, or raises and keeps nothing. Enter the permit at once."""
        terms = self._terms(caller, request, target.model, claim)
        salt = self.catalog.cache_salt(terms.caller.tenant, request.caching.salt, request.caching.key)
        reservation = await self._reserve(terms, request, target)
        try:
            terms = replace(terms, tier="reserved") if reservation else terms
            leases = await self.leasing.claims(terms, request.caching, request.prompts, target, salt)
            funding = await Funding.secure(self.limiter, terms, request, target, leases, salt)
        except BaseException:
            if reservation:
                reservation.release()
            raise
        funding.hold.reservation = reservation
        requester.current().exempt()  # its time is paid for from here on
        return Permit(terms, request, target, salt, funding, leases)

    async def move(self, permit: Permit, request: InferenceRequest, target: Target) -> None:
        """Takes a request on to another member, or to another model at that one's price. It counts once.

        Raises `ApiError`, and changes nothing, if the tenant's money or limits do not allow that.
        """
        terms = permit.terms
        if target.model.name != terms.price.model:
            price = self._price(terms.admitted_at, terms.caller, target.model, request)
            terms = replace(terms, price=price)
        leases = await self.leasing.claims(terms, request.caching, request.prompts, target, permit.salt)
        funding = await permit.funding.moved(terms, request, target, leases)
        permit.begin_again(terms, request, target, funding, leases)

    def _terms(
        self, caller: Caller, request: InferenceRequest, model: ServedModel, claim: IdempotencyClaim | None
    ) -> RequestTerms:
        # Its key may have ended, or its limits changed, while the request waited for its turns.
        caller, now = self.catalog.latest(caller), self.clock()
        check_standing(caller, now)
        self.models.check_allowed(caller, request.model)
        if not self.can_bill():
            raise database_unavailable()
        price = self._price(now, caller, model, request)
        request_id = claim.request_id if claim else new_id("req", now)
        return RequestTerms(request_id, request.route, caller, price, now, request.paid_tier)

    def _price(self, now: datetime, caller: Caller, model: ServedModel, request: InferenceRequest) -> Price:
        """A price with only `input` may have been set before its model was known to generate."""
        price = self.models.price_at(now, caller, model, request.paid_tier)
        if price.per_million.output is None and not request.encoding:
            message = f"The model {model.name!r} has no price for output; ask the operator to set one."
            raise ApiError(403, "model_not_priced", message, param="model")
        return price

    async def _reserve(
        self, terms: RequestTerms, request: InferenceRequest, target: Target
    ) -> Reservation | None:
        """Takes reserved tokens for the longest possible reply, since its tier cannot change halfway."""
        if not terms.caller.tenant.reserved_tokens_per_minute or request.tier not in tiers.MAY_BE_RESERVED:
            return None
        sampling, most, context = request.sampling, request.max_tokens, target.member.backend.max_model_len
        if most is None and not context:
            return None
        tokens = sum(
            one.tokens + sampling.n * (max((context or 0) - one.tokens, 1) if most is None else most)
            for one in target.prompts
        )
        return await self.limiter.reserve(terms.request_id, terms.caller, tokens)
