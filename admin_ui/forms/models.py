"""The fields of a model and of its members."""

from collections.abc import Mapping
from dataclasses import replace
from typing import get_args

import msgspec

from saltgate.admin_ui.forms.fields import Choice, CommaList, Count, Field, Paragraph, Password
from saltgate.billing.models.listing import Feature, Precision
from saltgate.billing.models.schemas import Model
from saltgate.billing.models.upstreams import KindName
from saltgate.billing.prices.offers import ModelKind

_Setting = str | int | float


class _Settings(Paragraph):
    """Lines of `name = value`. Text needs no quotes."""

    def parse(self, typed: str) -> dict[str, _Setting]:
        settings: dict[str, _Setting] = {}
        for line in filter(str.strip, typed.splitlines()):
            name, _, value = map(str.strip, line.partition("="))
            if not (name and value):
                raise ValueError("Expected a name and a value on each line, such as max_num_seqs = 32")
            if name in settings:
                raise ValueError(f"Expected {name} only once")
            try:
                settings[name] = msgspec.json.decode(value, type=_Setting)
            except msgspec.DecodeError:
                settings[name] = value
        return settings

    def text_of(self, value: Mapping[str, _Setting]) -> str:
        return "\n".join(f"{name} = {msgspec.json.encode(one).decode()}" for name, one in value.items())


SOURCE = Field("source", "Weights", "A hub id, or a folder on the server.", is_wide=True)
SETTINGS = _Settings(
    "settings", "Settings", "One on each line, as in saltgate.toml: quantization = int4", is_wide=True
)

_URL = Field("url", "Base URL", "Of a server with OpenAI's API. It usually ends in /v1.", is_wide=True)
_REMOTE_NAME = Field("model", "Its name for the model", "Empty is the name here.")
_API_KEY = Password(
    "api_key",
    "API key",
    "It is stored encrypted, and never shown again.",
    attributes={"autocomplete": "new-password"},  # or a browser would offer the user's own
)
_WEIGHT = Count("weight", "Weight", "Its share among the members of its priority.")
_PRIORITY = Count(
    "priority", "Priority", "The lowest goes first. Others get what it fails or has no room for."
)
_MAX_REQUESTS = Count("max_requests", "Requests at once", "With that many it is full. Empty is no limit.")
_TAKES_IMAGES = {True: "It takes them", False: "It takes none"}
_ISOLATIONS = {"salt": "By cache_salt", "tag": "By a tag in the prompt", "none": "Not at all"}

_MODEL_KIND = Choice(
    "model_kind",
    "Its model is for",
    options={one: one for one in get_args(ModelKind)},
    blank="As the probe finds",
)

FIRST_UPSTREAM = [
    replace(one, name=f"upstream.{one.name}") for one in (_URL, _REMOTE_NAME, _API_KEY, _MODEL_KIND)
]

OTHER_WEIGHTS = Choice(
    "force",
    "If these may be other weights, whose vectors do not fit those that tenants have stored",
    "Forcing also passes over a failed check of the last member that works.",
    options={False: "Refuse the change", True: "Force the change"},
    is_wide=True,
)

ENGINE_FIELDS: list[Field | str] = [
    replace(SOURCE, required=True),
    SETTINGS,
    "Routing",
    replace(_WEIGHT, name="engine.weight"),
    replace(_PRIORITY, name="engine.priority", hint="The lowest goes first. Empty is before every upstream."),
    replace(
        _MAX_REQUESTS, name="engine.max_requests", hint="With that many it is full. Empty is max_num_seqs."
    ),
]

LISTING_FIELDS = [
    Field("listing.display_name", "Display name"),
    Field("listing.hugging_face_id", "Hugging Face id", "Such as Qwen/Qwen3-8B."),
    Paragraph("listing.description", "Description", is_wide=True),
    Choice(
        "listing.quantization",
        "Quantization",
        options={one: one for one in get_args(Precision)},
        blank="The engine's, if it has one",
    ),
    Count("listing.max_output_length", "Longest reply", "Empty is the whole context.", unit="tokens"),
    CommaList("listing.features", "Features", f"Of {', '.join(get_args(Feature))}. Empty is the engine's."),
    CommaList(
        "listing.datacenters", "Countries that it runs in", "Codes such as DE, with commas between them."
    ),
]

FORCE = Choice(
    "force",
    "If no member would work",
    options={False: "Refuse the change", True: "Force the change"},
    is_wide=True,
)

STORED_KEY = Choice(
    "removes_key",
    "The stored key",
    "A new URL needs the key again.",
    options={False: "Keep it, unless another is typed", True: "Remove it"},
)


def upstream_fields(model: Model, *more: Field) -> list[Field | str]:
    """Beside an engine, an upstream that does not work is never refused, so there is nothing to force."""
    forcing: list[Field | str] = [] if model.source else ["Before it is saved", FORCE]
    if model.kind == "embedding":
        forcing = ["Before it is saved", OTHER_WEIGHTS]
    return [
        replace(_URL, required=True),
        _REMOTE_NAME,
        _API_KEY,
        *more,
        "Routing",
        _WEIGHT,
        _PRIORITY,
        _MAX_REQUESTS,
        Count(
            "first_token_timeout_ms", "Wait for the first token", "Then another member is tried.", unit="ms"
        ),
        "About the server",
        Choice("kind", "Kind", options={one: one for one in get_args(KindName)}, blank="As the probe finds"),
        _MODEL_KIND,
        Choice("cache_isolation", "Tenants are kept apart", options=_ISOLATIONS, blank="As the probe finds"),
        Count("max_model_len", "Context", "Empty is what it states.", unit="tokens"),
        Choice("takes_images", "Images", options=_TAKES_IMAGES, blank="As the probe finds"),
        Field("tokenizer", "Tokenizer", "A hub id or a folder, for exact holds."),
        CommaList("tiers", "Tiers that it schedules by", "Of priority and flex, with a comma between them."),
        CommaList("pass_fields", "Fields to pass on", "With commas between them. Empty is as for its kind."),
        *forcing,
    ]


def lease_fields(model: Model) -> list[Field]:
    """For a change that takes an engine away. Only an engine keeps caches that tenants have paid for."""
    options = {
        False: "Refuse if that would end one early",
        True: "Force the change, even if that ends them early",
    }
    field = Choice("force", "Caches that tenants have paid for", options=options, is_wide=True)
    return [field] if model.source else []
