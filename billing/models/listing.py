"""What the list of models says of one, beyond what Saltgate can find out by itself."""

import re
from typing import Annotated, Literal

from babel import Locale
from msgspec import Meta, Struct
from msgspec.structs import replace

from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import Label, Paragraph, optional_label, optional_paragraph

Precision = Literal["int4", "int8", "fp4", "mxfp4", "nvfp4", "fp6", "fp8", "mxfp8", "fp16", "bf16", "fp32"]
Feature = Literal["tools", "json_mode", "structured_outputs", "logprobs", "reasoning"]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class ModelListing(Struct, frozen=True, forbid_unknown_fields=True):
    """What the operator tells tenants and aggregators of a model. It changes no request.

    An engine knows its `quantization` and its `features`, and an upstream tells neither. Without
    `max_output_length` a reply may fill the context. `datacenters` are countries, as ISO 3166 codes.
    """

    display_name: Label | None = None
    description: Paragraph | None = None
    hugging_face_id: Label | None = None
    quantization: Precision | None = None
    max_output_length: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    features: Annotated[tuple[Feature, ...], Meta(max_length=20)] | None = None
    datacenters: Annotated[tuple[Label, ...], Meta(max_length=100)] = ()


def checked_listing(listing: ModelListing) -> ModelListing:
    hub_id = optional_label(listing.hugging_face_id, "listing.hugging_face_id")
    if hub_id and not _HUB_ID.fullmatch(hub_id):
        raise InvalidInputError.of("listing.hugging_face_id", "must be an id such as Qwen/Qwen3-8B.")
    return replace(
        listing,
        display_name=optional_label(listing.display_name, "listing.display_name"),
        description=optional_paragraph(listing.description, "listing.description"),
        hugging_face_id=hub_id,
        features=listing.features and tuple(dict.fromkeys(listing.features)),
        datacenters=tuple(dict.fromkeys(map(_checked_country, listing.datacenters))),
    )


def _checked_country(text: str) -> str:
    if not ((code := text.strip().upper()).isalpha() and code in Locale("en").territories):
        raise InvalidInputError.of("listing.datacenters", f"takes country codes such as DE, not {text!r}.")
    return code
