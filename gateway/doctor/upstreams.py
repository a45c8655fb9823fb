import ssl
from collections.abc import Iterator
from contextlib import suppress

import httpx
import msgspec

from gateway.backends.upstream import wire
from gateway.backends.upstream.config import UpstreamConfig
from gateway.doctor.findings import Finding, Setup

_PATIENCE_SECONDS = 10


def check_upstreams(setup: Setup) -> Iterator[Finding]:
    for name, config in setup.models.items():
        if isinstance(config, UpstreamConfig):
            yield _ask_for_models(f"upstream {name}", config)


def _ask_for_models(subject: str, config: UpstreamConfig) -> Finding:
    headers = {"authorization": f"Bearer {config.api_key}"} if config.api_key else {}
    try:
        # As a worker connects: with the system's certificates, and through no proxy.
        with httpx.Client(verify=ssl.create_default_context(), trust_env=False) as client:
            answer = client.get(f"{config.url}/models", headers=headers, timeout=_PATIENCE_SECONDS)
    except httpx.HTTPError as error:
        return Finding(
            "FAIL", subject, f"cannot reach {config.url}: {error}; check its URL, and that it is up"
        )
    if answer.status_code in (401, 403):
        return Finding("FAIL", subject, f"{config.url} refuses us; check its api_key in saltgate.toml")
    if answer.is_server_error and answer.status_code != 501:
        return Finding("FAIL", subject, f"{config.url} answers with status {answer.status_code}; see its log")
    with suppress(msgspec.DecodeError, UnicodeError):
        listed = [model.id for model in msgspec.json.decode(answer.content, type=wire.Models).data]
        if config.model in listed:
            return Finding("ok", subject, f"{config.url} serves {config.model}")
        if listed:
            advice = f"set its `model` in saltgate.toml to one that it does, such as {listed[0]}"
            return Finding("warn", subject, f"{config.url} does not list {config.model}; {advice}")
    return Finding(
        "warn", subject, f"{config.url} answers, but lists no models; check that it is the base URL"
    )
