from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from saltgate.billing.accounts.limits import Weight
from saltgate.billing.core.fields import Instant, Label
from saltgate.billing.models.listing import ModelListing
from saltgate.billing.models.upstreams import ENGINE, Capacity, Priority, Text, UpstreamConfig
from saltgate.billing.prices.offers import SCHEDULED_TIERS, ModelKind, ModelOffer

Upstreams = Annotated[list[UpstreamConfig], Meta(max_length=64)]
Aliases = Annotated[list[Label], Meta(max_length=100)]
Fallbacks = Annotated[list[Label], Meta(max_length=4)]
EngineSettings = Annotated[dict[str, str | int | float], Meta(max_length=50)]

MemberState = Literal["up", "down", "loading"]
ModelStatus = Literal["ready", "loading", "down", "draining", "retired"]


class EngineMember(Struct, frozen=True, forbid_unknown_fields=True):
    """The engine's place among a model's members, as an upstream's.

    Without a `priority` it comes before them all. Without `max_requests` it is full at its `max_num_seqs`.
    """

    weight: Weight = 1
    priority: Priority | None = None
    max_requests: Capacity | None = None
    draining: bool = False


class EngineSpec(Struct, frozen=True):
    """What an engine is loaded from. Any change of it loads another."""

    source: str
    settings: EngineSettings


class ModelDefinition(Struct, frozen=True, forbid_unknown_fields=True):
    """A model: an engine that runs `source`, a hub id or a folder, or `upstreams`, or both.

    `settings` are the engine's, named as in saltgate.toml. `fallbacks` are the models that take a request, in
    turn, when no member can. One that is `draining` takes no new requests. From `retires_at` it is not
    served, and its name leads to its `successor`.
    """

    name: Label
    source: Text | None = None
    settings: EngineSettings = {}
    engine: EngineMember = EngineMember()
    upstreams: Upstreams = []
    aliases: Aliases = []
    fallbacks: Fallbacks = []
    draining: bool = False
    retires_at: Instant | None = None
    successor: Label | None = None
    listing: ModelListing = ModelListing()

    @property
    def engine_spec(self) -> EngineSpec | None:
        return EngineSpec(self.source, self.settings) if self.source else None

    @property
    def member_names(self) -> list[str]:
        return [ENGINE] * bool(self.source) + [one.name for one in self.upstreams]

    @property
    def stated_kind(self) -> ModelKind | None:
        return next((one.model_kind for one in self.upstreams if one.model_kind), None)

    @property
    def weights(self) -> set[str]:
        """The names by which its members know what they run."""
        return {one.model for one in self.upstreams} | ({self.source} if self.source else set())

    @property
    def offer(self) -> ModelOffer:
        """Leases if it has an engine, and the tiers that any member schedules by."""
        tiers = (tier for tier in SCHEDULED_TIERS if any(tier in one.tiers for one in self.upstreams))
        return ModelOffer() if self.source else ModelOffer(tuple(tiers), has_leases=False)

    def is_retired(self, now: datetime) -> bool:
        return self.retires_at is not None and self.retires_at <= now


class ModelChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A change of a model. A field that is left out stays as it is. One that is given is replaced whole."""

    source: Text | UnsetType | None = UNSET
    settings: EngineSettings | UnsetType = UNSET
    engine: EngineMember | UnsetType = UNSET
    upstreams: Upstreams | UnsetType = UNSET
    aliases: Aliases | UnsetType = UNSET
    fallbacks: Fallbacks | UnsetType = UNSET
    draining: bool | UnsetType = UNSET
    retires_at: Instant | UnsetType | None = UNSET
    successor: Label | UnsetType | None = UNSET
    listing: ModelListing | UnsetType = UNSET


class StoredModel(Struct, frozen=True):
    """A name that has been served. Its row stays, so that `created_at` never changes.

    `definition` is what operators gave, and `fixed` what the last server to start had in its settings.
    Neither has keys: `api_keys` has them encrypted, by member, and `fixed_keys` names the members that have
    one. `loaded` is the last engine that did load.
    """

    id: str
    name: str
    definition: ModelDefinition | None
    api_keys: dict[str, str]
    loaded: EngineSpec | None
    fixed: ModelDefinition | None
    fixed_keys: list[str]
    created_at: datetime

    @property
    def in_force(self) -> ModelDefinition | None:
        return self.fixed or self.definition


class MemberHealth(Struct, frozen=True):
    """How a member was last seen. `detail` says what it runs on, or why it is down."""

    model: str
    member: str
    state: MemberState
    detail: str
    since: datetime


class Member(Struct, frozen=True):
    """A member as a server last saw it. Its `state` is null until one has."""

    name: str
    state: MemberState | None
    detail: str
    since: datetime | None
    has_api_key: bool


class Model(ModelDefinition, frozen=True, kw_only=True):
    """A model and its state. One that is `fixed` comes from a server's settings, and changes only there.

    `pending` is about new weights or settings that have not taken over: they are loading, or they failed to.
    `kind` is null until it has been found.
    """

    id: str
    kind: ModelKind | None
    fixed: bool
    status: ModelStatus
    members: list[Member]
    pending: Member | None
    created_at: datetime
