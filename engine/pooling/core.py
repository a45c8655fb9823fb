"""The loop of an embedding or reranking model, free of torch: schedule, run the model, send the results."""

import secrets
import time
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from saltgate.engine.errors import ContextLengthError, InvalidRequestError
from saltgate.engine.messages import Encode, Encoded, Event, Failed, Finished, Load, ModelInfo
from saltgate.engine.pooling.scheduler import InputRange, InputScheduler, QueuedRequest

Rows = NDArray[np.float32]
Pooler = Callable[[list[list[int]], list[int], bool], Iterator[Rows | None]]
"""Yields a row for each input. The second argument has the index at which each one's second text begins.

If the third is true, it first pauses with `None` between each layer and the next.
"""

_LEAST_NORM = 1e-12


class PoolingCore:
    """Holds the requests in flight. Nothing is cached, so an input costs the same whoever sent it before."""

    def __init__(
        self, info: ModelInfo, scheduler: InputScheduler, pooler: Pooler, *, normalizes: bool
    ) -> None:
        self.info = info
        self._scheduler = scheduler
        self._pooler = pooler
        self._normalizes = normalizes
        self._requests: dict[str, QueuedRequest] = {}
        self._paused: dict[str, Iterator[Rows | None]] = {}  # by request
        self._began_at: dict[str, float] = {}  # by request
        self._computed_tokens = 0
        self._id = secrets.token_hex(8)

    @property
    def request_count(self) -> int:
        return len(self._requests)

    @property
    def load(self) -> Load:
        """It has no slots: each step takes the inputs that fit, of any requests."""
        running = len(self._began_at)
        return Load(self._id, running, len(self._requests) - running, None, self._computed_tokens)

    def add(self, request: Encode) -> None:
        """Queues a request under a new id. Raises `InvalidRequestError` to refuse it."""
        self._check(request)
        self._requests[request.request_id] = self._scheduler.add(request)

    def abort(self, request_id: str) -> list[Event]:
        """Ends a request now. It is no error if it has ended already."""
        if not (queued := self._requests.get(request_id)):
            return []
        self._drop(queued)
        return [Finished(request_id, 0, queued.taken_tokens, 0, aborted=True)]

    def step(self) -> list[Event]:
        if not (ranges := self._scheduler.schedule()):
            return []
        request_id = ranges[0].queued.request.request_id
        work = self._paused.pop(request_id, None) or self._begin(ranges)
        if (rows := next(work)) is None:
            self._paused[request_id] = work
            return []
        events = []
        for one in ranges:
            count = one.stop - one.start
            events += self._events(one, rows[:count])
            rows = rows[count:]
        return events

    def _begin(self, ranges: list[InputRange]) -> Iterator[Rows | None]:
        inputs: list[list[int]] = []
        second_starts: list[int] = []
        for queued, start, stop, _ in ranges:
            self._began_at.setdefault(queued.request.request_id, time.monotonic())
            inputs += (own := queued.request.inputs[start:stop])
            second_starts += queued.request.second_starts[start:stop] or map(len, own)
        return self._pooler(inputs, second_starts, ranges[0].is_long)

    def _events(self, inputs: InputRange, rows: Rows) -> list[Event]:
        queued, request = inputs.queued, inputs.queued.request
        if not np.isfinite(rows).all():
            self._drop(queued)
            return [Failed(request.request_id, "The model gave a result that is not a number.")]
        if request.dimensions:
            rows = rows[:, : request.dimensions]
            if self._normalizes:
                rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), _LEAST_NORM)
        self._computed_tokens += sum(map(len, request.inputs[inputs.start : inputs.stop]))
        seconds = time.monotonic() - self._began_at[request.request_id]
        encoded = Encoded(request.request_id, inputs.start, len(rows), rows.astype("<f4").tobytes(), seconds)
        if not queued.is_done:
            return [encoded]
        self._drop(queued)
        return [encoded, Finished(request.request_id, 0, queued.taken_tokens, 0, aborted=False)]

    def _drop(self, queued: QueuedRequest) -> None:
        del self._requests[queued.request.request_id]
        self._paused.pop(queued.request.request_id, None)
        self._began_at.pop(queued.request.request_id, None)
        if not queued.is_done:
            self._scheduler.remove(queued)

    def _check(self, request: Encode) -> None:
        info, inputs = self.info, request.inputs
        if not (inputs and all(inputs)):
            raise InvalidRequestError("An input is empty.", param="input")
        if max(map(len, inputs)) > info.max_model_len:
            message = (
                f"This model's maximum context length is {info.max_model_len} tokens, and an input is longer."
            )
            raise ContextLengthError(message, param="input")
        if min(map(min, inputs)) < 0 or max(map(max, inputs)) >= info.vocab_size:
            message = f"An input has a token id outside the vocabulary (0 to {info.vocab_size - 1})."
            raise InvalidRequestError(message, param="input")
        if len(request.second_starts) not in (0, len(inputs)):
            raise InvalidRequestError(
                "'second_starts' must have an entry for each input.", param="second_starts"
            )
        if request.dimensions is not None and not 1 <= request.dimensions <= info.dimensions:
            raise InvalidRequestError(
                f"'dimensions' must be from 1 to {info.dimensions}.", param="dimensions"
            )
