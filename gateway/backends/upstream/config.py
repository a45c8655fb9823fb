from typing import Annotated

from msgspec import Meta, Struct

Text = Annotated[str, Meta(min_length=1)]


class UpstreamConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """`url` is the base URL, `model` the upstream's own name for it, and `tokenizer` a hub id or a folder."""

    url: Text
    model: Text
    api_key: Text | None = None
    tokenizer: Text | None = None
