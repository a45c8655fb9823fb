"""The way of an embedding or reranking request through a pool. Nothing is cached, so only load counts."""

import random
from collections.abc import AsyncIterator

from msgspec.structs import replace

from saltgate.engine.messages import Encode, Encoded, Event, Failed, Finished
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.link import Lost
from saltgate.gateway.backends.pool.members import Members
from saltgate.gateway.telemetry import metrics

_ATTEMPTS = 2  # a request that kills its engine must not take the whole pool


async def encoded_by_a_replica(
    members: Members, request: Encode, control: JobControl
) -> AsyncIterator[Event]:
    """The events that one engine would send. If a replica is lost, another does the inputs that are left."""
    ending: Event = Failed(request.request_id, "No replica of the model is ready.")
    done = 0
    for attempt in range(_ATTEMPTS):
        if not (ready := members.ready("decode")):
            break
        member = min(ready, key=lambda one: (one.link.requests, random.random()))
        metrics.count(metrics.replica_requests, members.model, member.replica.number)
        if attempt:
            metrics.count(metrics.replica_retries, members.model)
        rest = replace(request, inputs=request.inputs[done:], second_starts=request.second_starts[done:])
        async for event in member.link.encode(rest, control):
            if isinstance(event, Encoded):
                yield replace(event, start=done)
                done += event.count
            else:
                ending = event
        if not isinstance(ending, Lost):
            break
    if isinstance(ending, Finished):
        ending = replace(ending, computed_prompt_tokens=sum(map(len, request.inputs[:done])))
    yield ending
