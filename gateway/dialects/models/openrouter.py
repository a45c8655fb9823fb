"""A model as the document that OpenRouter asks of new providers. Its schema allows no other fields."""

from saltgate.billing.core.amounts import Amount
from saltgate.engine.sampling_params import MAX_STOPS, MAX_TOP_LOGPROBS, RANGES
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.models.entry import ModelEntry, per_token

_SUPPORTED: Json = {"type": "boolean"}
_RANGED = "temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"
_DESCRIPTORS: dict[str, Json] = {
    **{name: {"type": "range", "min": RANGES[name][0], "max": RANGES[name][1]} for name in _RANGED},
    "top_k": {"type": "integer", "min": 0, "max": RANGES["top_k"][1]},
    "top_logprobs": {"type": "integer", "min": 0, "max": MAX_TOP_LOGPROBS},
    "stop": {"type": "array", "max_items": MAX_STOPS},
}
_PARAMETERS = {"json_mode": ("response_format",), "logprobs": ("logprobs", "top_logprobs")}
"""Those of a feature, where they are not just its name."""


def for_openrouter(entry: ModelEntry) -> Json:
    listing = entry.listing
    stated = {
        "hugging_face_id": listing.hugging_face_id,
        "description": listing.description,
        "datacenters": [{"country_code": code} for code in listing.datacenters],
        "deprecation_date": entry.deprecation_date,
    }
    return {
        "schema_version": "2.4",
        "id": entry.id,
        "name": entry.display_name,
        "created": entry.created,
        "quantization": entry.quantization,
        "input_modalities": [_text_input(entry), *({"type": one} for one in entry.input_modalities[1:])],
        "output_modalities": [_text_output(entry)],
        "is_ready": entry.is_ready,
    } | {name: value for name, value in stated.items() if value}


def _text_input(entry: ModelEntry) -> Json:
    rates = entry.price.per_million
    pricing = [_price("prompt", rates.input), _price("cached_prompt", rates.cache_read)]
    for seconds, ttl in rates.ttls().items():
        pricing.append(write := _price("cache_write", rates.cache_write[ttl]) | {"ttl_seconds": seconds})
        if ttl == entry.price.implicit_ttl:
            pricing.append(write | {"implicit": True})
    inputs = _length("max_context_length", entry.model.max_model_len)
    return {"type": "text", "supported_inputs": inputs, "pricing": pricing}


def _text_output(entry: ModelEntry) -> Json:
    names = entry.sampling_fields + [name for one in entry.features for name in _PARAMETERS.get(one, (one,))]
    parameters = {name: _DESCRIPTORS.get(name, _SUPPORTED) for name in names}
    if (longest := entry.max_output_length) and "max_tokens" in parameters:
        parameters["max_tokens"] = {"type": "integer", "min": 1, "max": longest, "unit": "token"}
    return {
        "type": "text",
        "streaming": True,
        "supported_parameters": parameters,
        "pricing": [_price("completion", entry.price.per_million.output)],
    } | _length("max_length", longest)


def _price(kind: str, rate: Amount | None) -> Json:
    assert rate is not None  # only models that generate are listed
    return {"type": kind, "unit": "token", "cost_usd": per_token(rate)}


def _length(name: str, tokens: int | None) -> Json:
    return {name: {"value": tokens, "unit": "token"}} if tokens else {}
