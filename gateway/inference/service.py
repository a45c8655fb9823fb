import asyncio
from collections.abc import Mapping

from billing.accounts.schemas import Caller
from billing.catalog import Catalog
from billing.clock import Clock
from billing.ids import new_id
from billing.metering.recorder import UsageRecorder
from engine.messages import Generate
from gateway.backends.embedded import EmbeddedBackend
from gateway.errors import ApiError, database_unavailable
from gateway.inference.rendering import render
from gateway.inference.reply import Reply
from gateway.inference.request import InferenceRequest
from gateway.inference.settlement import Admission


class Inference:
    def __init__(
        self, backends: Mapping[str, EmbeddedBackend], catalog: Catalog, recorder: UsageRecorder, clock: Clock
    ) -> None:
        self._backends = backends
        self._catalog = catalog
        self._recorder = recorder
        self._clock = clock
        self._in_flight: set[Reply] = set()

    @property
    def can_bill(self) -> bool:
        return not (self._catalog.is_stalled or self._recorder.is_stalled)

    def models_for(self, caller: Caller) -> list[str]:
        """The models that the caller can use, which are those with a price for it."""
        return [name for name in self._backends if self._catalog.prices.in_force(name, caller, self._clock())]

    async def start(self, caller: Caller, request: InferenceRequest) -> Reply:
        """Raises if the request is refused, which leaves no record. A reply always leaves one."""
        backend = self._backends.get(request.model)
        if backend is None:
            raise self.unknown_model(caller, request.model)
        prompts = await asyncio.to_thread(render, request, backend.tokenizer, backend.info)
        admission = self._admit(caller, request, backend)
        salt = self._catalog.cache_salt(caller, request.cache_salt)
        generations = [
            Generate(f"{admission.request_id}/{index}", prompt, request.sampling, salt)
            for index, prompt in enumerate(prompts)
        ]
        reply = Reply(admission, generations, backend, self._recorder, self._clock)
        self._in_flight.add(reply)
        reply.settlement.add_done_callback(lambda _: self._in_flight.discard(reply))
        return reply

    async def cancel_and_settle(self) -> None:
        for reply in self._in_flight:
            reply.cancel()
        if self._in_flight:
            await asyncio.wait([reply.settlement for reply in self._in_flight])

    def unknown_model(self, caller: Caller, name: str) -> ApiError:
        offered = ", ".join(self.models_for(caller)) or "none"
        message = f"The model {name[:200]!r} does not exist. Available models: {offered}."
        return ApiError(404, "model_not_found", message, param="model")

    def _admit(self, caller: Caller, request: InferenceRequest, backend: EmbeddedBackend) -> Admission:
        if not self.can_bill:
            raise database_unavailable()
        if not backend.is_connected:
            raise ApiError(503, "model_unavailable", "The model's engine is not running; try again shortly.")
        now = self._clock()
        price = self._catalog.prices.in_force(request.model, caller, now)
        if price is None:
            message = (
                f"The model {request.model!r} has no price in {caller.currency}; ask the operator to set one."
            )
            raise ApiError(403, "model_not_priced", message, param="model")
        return Admission(new_id("req", now), request.route, caller, price, now)
