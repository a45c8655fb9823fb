"""A model as a worker serves it: a definition, its members, and the choice among them."""

import zlib
from collections.abc import Mapping, Sequence
from datetime import datetime

from saltgate.billing.models.schemas import MemberState, ModelDefinition
from saltgate.billing.models.upstreams import ENGINE
from saltgate.billing.prices.offers import ModelOffer
from saltgate.engine.messages import ModelKind
from saltgate.gateway.backends.capabilities import Capabilities
from saltgate.gateway.backends.interface import CacheRetention
from saltgate.gateway.backends.routing.router import CachedPrefix, Router
from saltgate.gateway.errors import ApiError
from saltgate.gateway.models.likeness import difference
from saltgate.gateway.models.member import Member

_NUMBERS = 256


class ServedModel:
    """It is replaced whole when its definition changes. The members that stay keep their state.

    `absent` has the state of each member that it should have and has not, such as an engine that is loading.
    """

    def __init__(
        self,
        definition: ModelDefinition,
        members: Sequence[Member],
        absent: Mapping[str, tuple[MemberState, str]],
        created_at: datetime,
    ) -> None:
        self.name = definition.name
        self.definition = definition
        self.members = list(members)
        self.absent = absent
        self.created_at = created_at
        self.engine = next((one for one in members if one.name == ENGINE), None)
        self.has_alternatives = len(members) > 1 or bool(definition.fallbacks)
        self.numbers = _numbered(members)
        self._router = Router({number: one.policy.weight for one, number in self.numbers.items()})

    @property
    def kind(self) -> ModelKind | None:
        """That of the first member whose kind is known."""
        for member in self.members:
            if kind := member.backend.kind:
                return kind
        return None

    @property
    def dimensions(self) -> int | None:
        encoders = filter(None, (one.backend.encoder for one in self.members))
        return next((one.dimensions for one in encoders if one.dimensions), None)

    @property
    def offer(self) -> ModelOffer:
        return self.definition.offer.for_kind(self.kind)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities.common_to([one.backend.capabilities for one in self.fitting_members])

    @property
    def fitting_members(self) -> list[Member]:
        """The members, but for those that serve another model than the first does."""
        return (
            self.members
            if len(self.members) == 1
            else [one for one in self.members if not self.misfit_of(one)]
        )

    def misfit_of(self, member: Member) -> str | None:
        return difference(member, self.members)

    @property
    def retention(self) -> CacheRetention | None:
        return self.engine.backend.retention if self.engine else None

    @property
    def is_ready(self) -> bool:
        return any(one.backend.is_ready for one in self.members)

    @property
    def max_model_len(self) -> int | None:
        """The least of its members', so that any of them can take a request over."""
        return min(filter(None, (one.backend.max_model_len for one in self.members)), default=None)

    @property
    def description(self) -> str:
        if len(self.members) == 1:
            return self.members[0].backend.description
        return f"a pool of {len(self.members)} members" if self.members else "nothing yet"

    @property
    def health(self) -> dict[str, tuple[MemberState, str]]:
        present: dict[str, tuple[MemberState, str]] = {
            one.name: ("down", cause) if (cause := self.misfit_of(one)) else one.health
            for one in self.members
        }
        return present | dict(self.absent)

    def is_like(self, other: "ServedModel") -> bool:
        own = self.definition, self.members, self.absent, self.created_at
        return own == (other.definition, other.members, other.absent, other.created_at)

    def unavailable(self) -> ApiError:
        if self.definition.draining:
            return ApiError(503, "model_unavailable", "The model takes no new requests for now.")
        return ApiError(503, "model_unavailable", "The model is not running; try again shortly.")

    def choose(self, members: Sequence[Member], cached: Mapping[int, CachedPrefix]) -> Member:
        """One of the first priority that has room. If none has, the request queues at the first priority."""
        if len(members) == 1:
            return members[0]
        members = [one for one in members if one.has_room and not one.backend.is_starting] or members
        first = min(one.policy.priority for one in members)
        by_number = {self.numbers[one]: one for one in members if one.policy.priority == first}
        return by_number[self._router.choose({number: one.load for number, one in by_number.items()}, cached)]


def _numbered(members: Sequence[Member]) -> dict[Member, int]:
    """Numbers from names, so that all workers agree on them, and a new member changes no other's."""
    numbers: dict[Member, int] = {}
    for member in sorted(members, key=lambda one: one.name):
        number = zlib.crc32(member.name.encode()) % _NUMBERS
        while number in numbers.values():
            number += 1
        numbers[member] = number
    return numbers
