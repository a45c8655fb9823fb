"""A model as OpenAI's and Anthropic's SDKs read it."""

from saltgate.billing.core.amounts import Amount
from saltgate.billing.prices.schemas import Price
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.models.entry import ModelEntry, per_token

_OUTPUTS: dict[str | None, str] = {
    "embedding": "embeddings",
    "reranking": "rerank",
}  # as OpenRouter names them


def for_openai(entry: ModelEntry) -> Json:
    """With the flat fields that aggregators read. They take `pricing` for USD, so no other is called that."""
    listing, price, context = entry.listing, entry.price, entry.model.max_model_len
    stated = {
        "description": listing.description,
        "hugging_face_id": listing.hugging_face_id,
        "datacenters": [{"country_code": code} for code in listing.datacenters],
        "deprecation_date": entry.deprecation_date,
        "shutdown_date": entry.retires_at and entry.retires_at.date().isoformat(),
        "successor": entry.successor,
        "dimensions": entry.model.dimensions,
    }
    return {
        "id": entry.id,
        "object": "model",
        "created": entry.created,
        "owned_by": "saltgate",
        "kind": entry.model.kind,
        "max_model_len": context,
        "aliases": entry.aliases,
        "name": entry.display_name,
        "context_length": context,
        "max_output_length": entry.max_output_length,
        "input_modalities": entry.input_modalities,
        "output_modalities": [_OUTPUTS.get(entry.model.kind, "text")],
        "quantization": entry.quantization,
        "currency": price.currency,
        "pricing" if price.currency == "USD" else "local_pricing": _pricing(price),
        "supported_sampling_parameters": entry.sampling_fields,
        "supported_features": entry.features,
        "is_ready": entry.is_ready,
    } | {name: value for name, value in stated.items() if value}


def for_anthropic(entry: ModelEntry) -> Json:
    return {
        "id": entry.id,
        "type": "model",
        "kind": entry.model.kind,
        "input_modalities": entry.input_modalities,
        "display_name": entry.display_name,
        "created_at": entry.model.created_at.replace(microsecond=0),
        "lifecycle": "deprecated" if entry.retires_at else "active",
        "retires_at": entry.retires_at,
        "successor": entry.successor,
        "max_input_tokens": entry.model.max_model_len,
        "max_tokens": entry.max_output_length,
        "aliases": entry.aliases,
    }


def _pricing(price: Price) -> Json:
    """A write is at the TTL that a request gets unasked, or else at the shortest."""
    rates = price.per_million
    pricing = {"prompt": rates.input, "completion": rates.output or Amount()}
    if rates.cache_read is not None:
        pricing["input_cache_read"] = rates.cache_read
    if ttl := price.implicit_ttl or next(iter(rates.ttls().values()), None):
        pricing["input_cache_write"] = rates.cache_write[ttl]
    return {name: per_token(rate) for name, rate in pricing.items()}
