"""What the list of models says of one, beyond what Saltgate can find out by itself."""

from msgspec import Struct

from saltgate.billing.core.fields import Label, Paragraph


class ModelListing(Struct, frozen=True, forbid_unknown_fields=True):
    display_name: Label | None = None
    description: Paragraph | None = None


def checked_listing(listing: ModelListing) -> ModelListing:
    return listing
