"""Bounds the requests that a worker has in hand, their bytes, and how long their bodies may take."""

import time
from dataclasses import dataclass
from typing import Self

from litestar.types import ASGIApp, Message, Receive, ReceiveMessage, Scope, Send

from saltgate.engine.scheduler.fair_limit import FairLimit
from saltgate.gateway.errors import ApiError
from saltgate.gateway.fairness.queue import overloaded
from saltgate.gateway.fairness.queues import WorkKind, WorkQueues
from saltgate.gateway.fairness.requester import Requester, hold_nothing
from saltgate.gateway.http.access import Access, access_of
from saltgate.gateway.http.bodies import MAX_BODY_BYTES
from saltgate.gateway.http.connections import Connection
from saltgate.gateway.http.headers import header
from saltgate.gateway.timeouts import CoarseTimeouts

_REQUESTS_OF_STRANGERS = 1024
_BYTES_OF_TENANTS, _BYTES_OF_STRANGERS = 256 * 2**20, 16 * 2**20
_PUBLIC_BODY_BYTES = 16 * 1024
_LEAST_BYTES_A_SECOND = 4096
_PART_BYTES = 64 * 1024
_UNCOUNTED_BYTES = 1024  # of an answer: far less than the request itself takes, which is counted
_SLOT = "slot"  # in a request's state

# For a route's `opt`.
ALWAYS_ANSWERED = {"always_answered": True}
ASSIGNS_ITS_SLOT = {"assigns_its_slot": True}  # the handler identifies its caller, and calls `Slot.assign`


def public_body_of(most_bytes: int) -> dict[str, int]:
    """The `opt` of a public route whose body may be larger than a small form."""
    return {"public_body_bytes": most_bytes}


@dataclass(frozen=True)
class _Pool:
    requests: FairLimit
    bytes: FairLimit


class Capacity:
    """A worker's pools of requests and bytes: one for tenants, one for strangers. The operator needs none."""

    def __init__(self, queues: WorkQueues, max_requests: int, timeout_seconds: float) -> None:
        self.queues = queues
        self.timeout_seconds = timeout_seconds
        self.timeouts = CoarseTimeouts()
        self.of_tenants = _Pool(FairLimit(max_requests), FairLimit(_BYTES_OF_TENANTS))
        self.of_strangers = _Pool(FairLimit(_REQUESTS_OF_STRANGERS), FairLimit(_BYTES_OF_STRANGERS))


def assigning_slots(app: ASGIApp) -> ASGIApp:
    """The middleware that counts a request against its owner. It follows the guard, which finds the owner."""

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        await slot_of(scope).assign_by_route()
        await app(scope, receive, send)

    return middleware


def slot_of(scope: Scope) -> "Slot":
    slot: Slot = scope["state"][_SLOT]
    return slot


class Slot:
    """One request's part of a worker's capacity, for the length of a `with` block.

    A report or a public request does all its work in turns, and gives each up while it waits for its client.
    """

    def __init__(
        self,
        capacity: Capacity,
        connection: Connection,
        requester: Requester,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        self._capacity = capacity
        self._connection = connection
        self._requester = requester
        self._scope = scope
        self._receive = receive
        self._send = send
        self._pool: _Pool | None = None
        self._turns: WorkKind | None = None
        self._most_body_bytes: int | None = None
        self._held_bytes = self._copied_bytes = 0
        self._patience = capacity.timeout_seconds
        self._expects_body = True

    def __enter__(self) -> Self:
        self._scope["state"][_SLOT] = self
        self._requester.hold_copies = self._hold_copies
        self._connection.has_asked, self._connection.idle_since = True, time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        self._release()
        self._connection.requests.discard(self)
        self._connection.idle_since = time.monotonic()
        del self._scope["state"][_SLOT]  # it refers back to the scope
        self._requester.checks.clear()  # they hold the request, and tasks that it started keep the requester
        self._requester.hold_copies = hold_nothing

    async def assign_by_route(self) -> None:
        """Count the request against the owner that its route's access implies. Raises `ApiError` if full."""
        options, access = self._scope["route_handler"].opt, access_of(self._scope)
        self._connection.requests.add(self)
        self._requester.checks.append(self._check_room)  # unread answers may fill a share meanwhile
        try:
            if access is Access.TENANT:
                await self.assign(self._scope["auth"].tenant.id, is_report="needs_database" in options)
            elif access is Access.OPERATOR:
                await self.assign(None)
            elif options.get("always_answered"):
                # An owner apart, as a probe may have the address of a proxy that floods come through.
                owner = f"{self._requester.owner} probes"
                self._requester.change_owner(owner, self._capacity.queues.for_reports)
            elif not options.get("assigns_its_slot"):
                await self.assign_to_stranger(options.get("public_body_bytes", _PUBLIC_BODY_BYTES))
        except ApiError:  # the refusal may be throttled, and holds nothing meanwhile
            self._release()
            self._connection.requests.discard(self)
            raise

    async def assign(self, tenant_id: str | None, *, is_report: bool = False) -> None:
        """Count the request against a tenant's share. Without a tenant it is the operator's, and exempt."""
        body_bytes, self._most_body_bytes = self._held_bytes, None
        self._release()
        self._connection.owner = tenant_id or ""
        if tenant_id is None:
            self._requester.exempt()
            return
        queues = self._capacity.queues
        self._requester.change_owner(tenant_id, queues.for_reports if is_report else queues.for_prompts)
        await self._enter(self._capacity.of_tenants, "report" if is_report else None)
        self._hold(body_bytes)

    async def assign_to_stranger(self, most_body_bytes: int = _PUBLIC_BODY_BYTES) -> None:
        self._most_body_bytes = most_body_bytes
        await self._enter(self._capacity.of_strangers, "public")

    async def receive(self) -> ReceiveMessage:
        if not self._expects_body:
            return await self._receive()
        declared = int(header(self._scope, b"content-length") or 0)
        self._check_size(declared)
        self._requester.end_turn()
        message = await self._receive_in_time()
        if message["type"] != "http.request":
            raise ApiError(400, "invalid_json", "The request body was cut short.")
        size = len(message["body"])
        self._requester.input_bytes += size
        # Granian tells of the end in an empty message of its own, which takes a trip to its thread.
        if 0 < declared == self._requester.input_bytes and not header(self._scope, b"transfer-encoding"):
            message["more_body"] = False
        self._expects_body = message.get("more_body", False)
        self._check_size(self._requester.input_bytes)
        self._patience = min(self._capacity.timeout_seconds, self._patience + size / _LEAST_BYTES_A_SECOND)
        in_memory = min(size, MAX_BODY_BYTES - self._held_bytes)  # only an upload has more, on disk
        self._check_room(in_memory)
        self._hold(in_memory)
        if not self._expects_body:
            self._requester.check()
        if self._turns:
            await self._requester.begin_turn(self._turns)
        return message

    async def send(self, message: Message) -> None:
        self._expects_body = False
        self._requester.end_turn()
        if message["type"] == "http.response.start":
            await self._requester.throttle()
        self._connection.sending_since[self] = time.monotonic()
        try:
            if message["type"] == "http.response.body" and len(message["body"]) > _UNCOUNTED_BYTES:
                await self._send_counted(message["body"], has_more=message.get("more_body", False))
            else:
                await self._send(message)
        finally:
            del self._connection.sending_since[self]
        if self._turns and message.get("more_body"):
            await self.give_way()

    async def give_way(self) -> None:
        """Between the parts of long work, pay for the last turn and wait for the next without a deadline."""
        self._requester.end_turn()
        self._requester.is_patient = True
        if self._turns:
            await self._requester.begin_turn(self._turns)

    async def _enter(self, pool: _Pool, turns: WorkKind | None) -> None:
        owner = self._requester.owner
        if not (pool.requests.has_room(owner, 1) and pool.bytes.has_room(owner, 0)):
            raise overloaded()
        pool.requests.take(owner, 1)
        self._pool, self._turns = pool, turns
        if turns:
            await self._requester.begin_turn(turns)

    def _release(self) -> None:
        self._requester.end_turn()
        if self._pool:
            self._pool.requests.give_back(self._requester.owner, 1)
            self._hold(-self._held_bytes)
        self._pool = self._turns = None

    async def _receive_in_time(self) -> ReceiveMessage:
        began = time.monotonic()
        try:
            return await self._capacity.timeouts.wait_for(self._receive(), self._patience)
        except TimeoutError:
            message = (
                f"The request body stalled after {self._requester.input_bytes:,} bytes. It may pause for "
                f"{self._capacity.timeout_seconds} s, and must average {_LEAST_BYTES_A_SECOND >> 10} KiB/s."
            )
            raise ApiError(408, "request_timeout", message) from None
        finally:
            self._patience -= time.monotonic() - began

    async def _send_counted(self, body: bytes, *, has_more: bool) -> None:
        """Send in parts, since Granian would copy a body whole and keep it until the client has read it.

        An answer cannot be refused, so it counts only up to its tenant's share. What strangers are sent is
        the same for all, and takes no memory of its own.
        """
        size = 0
        if self._pool is self._capacity.of_tenants:
            size = min(len(body), max(0, self._pool.bytes.room(self._requester.owner) + 1))
        self._hold(size)
        for start in range(0, len(body), _PART_BYTES):
            self._connection.sending_since[self], end = time.monotonic(), start + _PART_BYTES
            more_body = has_more or end < len(body)
            await self._send({"type": "http.response.body", "body": body[start:end], "more_body": more_body})
        self._hold(-size)

    def _check_size(self, size: int) -> None:
        if self._most_body_bytes and size > self._most_body_bytes:
            message = f"The request body is over {self._most_body_bytes >> 10} KiB."
            raise ApiError(413, "request_too_large", message)

    def _check_room(self, size: int = 0) -> None:
        if self._pool and not self._pool.bytes.has_room(self._requester.owner, size):
            raise overloaded()

    def _hold_copies(self, size: int) -> None:
        """`size` is of all copies, since a request may be rendered several times."""
        if (more := size - self._copied_bytes) > 0:
            self._check_room(more)
            self._hold(more)
            self._copied_bytes = size

    def _hold(self, size: int) -> None:
        if self._pool and size:
            self._pool.bytes.take(self._requester.owner, size)
            self._held_bytes += size
