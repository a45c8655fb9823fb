"""A worker's queues, one for each kind of work, and its budgets of time."""

from typing import Literal

from saltgate.engine.devices import machine
from saltgate.gateway.fairness.budget import TimeBudget
from saltgate.gateway.fairness.queue import FairQueue

WorkKind = Literal["short", "long", "lookup", "report", "public"]

THREADS = 48
"""The size of a worker's thread pool: more than all the queues' places, so bookkeeping always finds one."""


class WorkQueues:
    """The queues that use the database have few places, which leaves connections for bookkeeping."""

    def __init__(self) -> None:
        self.by_kind: dict[WorkKind, FairQueue] = {
            "short": FairQueue(16, 8),  # tokenizing and hashing a small request
            "long": FairQueue(8, min(3, max(1, machine.usable_cores() // 4))),  # a large one, or a schema
            "lookup": FairQueue(6, 3),  # what a request to a model reads from the database, or stores
            "report": FairQueue(3, 1),  # all of a request for an account, a file or a page of the portal
            "public": FairQueue(2, 1),  # all of a request from somebody who is not known
        }
        # Apart, so that a tenant's export does not delay its own prompts.
        self.for_prompts = TimeBudget(rate=0.1, burst_seconds=2)
        self.for_reports = TimeBudget(rate=0.25, burst_seconds=5)
        # Time on the event loop counts here too, since everybody waits for as long as a burst of it lasts.
        self.for_the_loop = TimeBudget(rate=0.1, burst_seconds=0.25)
        # Work that was taken to be quick and held up the loop. Paying for it is no help to those who waited.
        self.for_stalls = TimeBudget(rate=0.02, burst_seconds=0.02)
