"""Pieces of LiteLLM's configs and exports."""

import hashlib
from pathlib import Path

SAMPLES = Path(__file__).parents[1] / "gateway" / "importing"


def key(name, **fields):
    return {"token": hashlib.sha256(f"sk-{name}".encode()).hexdigest(), "key_alias": name} | fields


def deployment(name="m", *, info=None, **params):
    params = {"model": f"openai/{name}", "api_base": "http://127.0.0.1:9/v1"} | params
    return {"model_name": name, "litellm_params": params, "model_info": info}


def said_of(report, subject):
    return " ".join(one["difference"] for one in report["differences"] if subject in one["applies_to"])
