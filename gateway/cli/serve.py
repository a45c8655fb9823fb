"""`saltgate serve`: the gateway's settings, and their checks."""

import math
from dataclasses import asdict, fields
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Any

import click

from saltgate.billing.accounts.credentials import hash_secret
from saltgate.billing.core.urls import checked_http_url
from saltgate.billing.sign_up.config import SignUpMode
from saltgate.engine.config import EngineConfig
from saltgate.engine.garbage import making_permanent_objects
from saltgate.engine.process.spawning import spawned_ahead
from saltgate.gateway.cli.engines import DEFAULTS, checked_pools, engine_settings, pool_settings
from saltgate.gateway.cli.integrations import (
    alert_config,
    checked_public_url,
    mail_config,
    mail_settings,
    stripe_config,
)
from saltgate.gateway.cli.models import (
    ConfiguredModel,
    engine_configs,
    engine_defaults,
    fixed_models,
    served_models,
)
from saltgate.gateway.cli.settings import (
    RECORD_DAYS,
    choice_of,
    cipher_of,
    given_secret,
    resolve_database_url,
    setting,
    store_settings,
)
from saltgate.gateway.cli.sign_up_settings import sign_up_config, sign_up_settings
from saltgate.gateway.cli.upstreams import upstream_models
from saltgate.gateway.config import DEFAULT_MODEL, GatewayConfig, PoolConfig
from saltgate.gateway.server.address import Address
from saltgate.gateway.server.tls import Tls
from saltgate.gateway.telemetry.log_format import LogFormat

_NO_MODEL = "none"
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
_MOST_TOKENS = 10**12


@click.command()
@setting(
    "--model",
    multiple=True,
    help="A hub id or a folder. Repeatable. With none, only the other models are served.",
    show_default=f"{DEFAULT_MODEL}, unless there are other models",
)
@setting(
    "--served-model-name",
    multiple=True,
    help="The name that tenants use, one for each model.",
    show_default="as given in --model",
)
@setting(
    "--upstream",
    multiple=True,
    metavar="NAME=URL",
    help="An OpenAI-compatible server. Repeatable; with one name, they are a pool.",
)
@setting("--host", default="127.0.0.1", help="The address to listen on.")
@setting("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free one.")
@setting("--tls-cert", type=_FILE, help="A certificate with its chain, in PEM. With it, HTTPS is served.")
@setting("--tls-key", type=_FILE, help="Its private key, in PEM and not encrypted.")
@setting(
    "--trusted-proxy",
    multiple=True,
    metavar="ADDRESS",
    help="A proxy, or a network of them, whose X-Forwarded-For is believed. Repeatable.",
    show_default="none",
)
@setting(
    "--allow-private-network",
    multiple=True,
    metavar="NETWORK",
    help="A private address or network that URLs named by any tenant may reach. Repeatable.",
    show_default="none",
)
@setting(
    "--metrics-port",
    type=click.IntRange(1, 65535),
    help="A second port on --host, where metrics need no key. Keep it from the public.",
    show_default="none",
)
@setting(
    "--client-timeout-seconds",
    type=click.IntRange(1, 3600),
    default=GatewayConfig.client_timeout_seconds,
    help="How long a client may take over its headers, or pause in its body.",
)
@setting("--workers", type=click.IntRange(1, 256), default=1, help="HTTP workers. More than one needs Redis.")
@setting(
    "--redis-url",
    help="Where workers share limits and holds: redis://HOST:PORT, redis+cluster://HOST:PORT,... or "
    "redis+sentinel://HOST:PORT,.../SERVICE. For TLS, begin with rediss.",
    show_default="in the one worker's memory",
)
@setting(
    "--max-requests",
    type=click.IntRange(1, 1_000_000),
    default=GatewayConfig.max_requests,
    help="Requests that one worker takes at once.",
)
@setting(
    "--drain-seconds",
    type=click.IntRange(0, 86_400),
    default=GatewayConfig.drain_seconds,
    help="How long running requests may take after SIGTERM or Ctrl-C.",
)
@setting(
    "--database-grace-seconds",
    type=click.IntRange(1, 86_400),
    default=GatewayConfig.database_grace_seconds,
    help="How long known keys are served while the database is down.",
)
@setting(
    "--response-days",
    type=click.IntRange(0, 3650),
    default=GatewayConfig.response_days,
    help="How long a response of /v1/responses is stored. With 0, none is.",
)
@setting(
    "--response-gb",
    type=click.IntRange(1, 10**6),
    default=GatewayConfig.response_gb,
    help="The most that one tenant's stored responses take. Past it, its oldest are deleted early.",
)
@setting(
    "--record-days", type=RECORD_DAYS, help="How long request records are kept.", show_default="for ever"
)
@setting(
    "--log-format",
    type=choice_of(LogFormat),
    default=GatewayConfig.log_format,
    help="auto is text on a terminal, and JSON otherwise.",
)
@setting("--otlp-endpoint", metavar="URL", help="An OTLP/HTTP collector for traces.", show_default="none")
@setting("--alert-url", metavar="URL", help="Where alerts are posted.", show_default="none")
@setting("--stripe-url", metavar="URL", help="A proxy or stand-in for Stripe's API.", show_default="Stripe")
@mail_settings
@sign_up_settings
@store_settings
@setting(
    "--ram-cache-tokens",
    type=click.IntRange(0, _MOST_TOKENS),
    help="The cache's tier in RAM, for each model.",
    show_default="a tenth of free memory",
)
@setting(
    "--disk-cache-tokens",
    type=click.IntRange(0, _MOST_TOKENS),
    help="The cache's tier on disk, for each model. It is the pool that leases are sold from.",
    show_default="a quarter of the free space",
)
@setting(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Holds the cache's tier on disk.",
    show_default="cache in the data folder",
)
@setting(
    "--cache-share",
    type=click.FloatRange(0, 1),
    default=GatewayConfig.cache_share,
    help="Of each pool, for a tenant without a cache_tokens limit.",
)
@setting(
    "--cache-history-days",
    type=click.IntRange(0, 3650),
    default=GatewayConfig.cache_history_days,
    help="How long hashes of prompts are kept for advice.",
)
@engine_settings
@pool_settings
def serve(host: str, port: int, **settings: Any) -> None:
    """Migrate the database, then start the engines and the gateway.

    SALTGATE_ADMIN_KEY sets the admin key. Without it, one is made at first start and shown once, or without
    a terminal written to first-start.txt in the data folder.
    SALTGATE_STRIPE_KEY and SALTGATE_STRIPE_WEBHOOK_SECRET turn on Stripe. SALTGATE_ALERT_SECRET signs alerts.
    SALTGATE_ENCRYPTION_KEY encrypts upstreams' keys in the database. Without it, a key in the data folder
    does.
    """
    config, models, tls = checked_settings(**settings)
    try:
        address = Address.find_free(host, port, tls)
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"cannot listen on {host} port {port}: {error}") from error

    if config.metrics_port == address.port:
        raise click.UsageError("--metrics-port must differ from --port")
    # The engines import torch while this process imports the database's and the web's libraries.
    with spawned_ahead(0 if config.ray_address else len(models)) as spares:
        with making_permanent_objects():
            from saltgate.gateway.server import serve as server

        server.serve(address, config, models, spares)


def checked_settings(
    model: tuple[str, ...],
    served_model_name: tuple[str, ...],
    upstream: tuple[str, ...],
    tls_cert: Path | None,
    tls_key: Path | None,
    alert_url: str | None,
    stripe_url: str | None,
    smtp_url: str | None,
    mail_from: str | None,
    sign_up: SignUpMode,
    sign_up_domain: tuple[str, ...],
    trusted_proxy: tuple[str, ...],
    allow_private_network: tuple[str, ...],
    **settings: Any,
) -> tuple[GatewayConfig, dict[str, EngineConfig], Tls | None]:
    """Turn the settings into configs, or refuse them. It starts nothing, since `doctor` calls it too."""
    own = {field.name: settings.pop(field.name) for field in fields(GatewayConfig) if field.name in settings}
    own |= {"alerts": alert_config(alert_url), "stripe": stripe_config(stripe_url)}
    own["public_url"] = checked_public_url(own["public_url"])
    own["mail"] = mail_config(smtp_url, mail_from, own["public_url"])
    own["sign_up"] = sign_up_config(sign_up, sign_up_domain, has_mail=bool(own["mail"]))
    own["trusted_proxies"] = tuple(_network("--trusted-proxy", one) for one in trusted_proxy)
    own["allowed_private_networks"] = tuple(
        _network("--allow-private-network", one) for one in allow_private_network
    )
    upstreams, sources = upstream_models(upstream), [one for one in model if one != _NO_MODEL]
    models = served_models(sources, served_model_name)
    if not (model or models or upstreams):
        models, own["has_only_the_default"] = [ConfiguredModel(DEFAULT_MODEL, DEFAULT_MODEL)], True
    if not models:
        _refuse_settings_of_fixed_engines(settings | {"ray_address": own["ray_address"]})
    engines, pools = engine_configs(models, settings, own["data_dir"], on_cluster=bool(own["ray_address"]))
    own["pools"] = checked_pools(own["ray_address"], pools)
    own["models"] = fixed_models(models, engines, upstreams)
    own["own_settings"] = {one.name: one.table.settings.keys() - {"replicas"} for one in models if one.table}
    own["engine_defaults"] = engine_defaults(settings, own["data_dir"])
    tls = _tls(tls_cert, tls_key)
    return _gateway_config(own), engines, tls


def _network(flag: str, text: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(text.strip(), strict=False)
    except ValueError:
        message = f"{flag} takes an IP address, or a network such as 10.0.0.0/8; not {text!r}"
        raise click.UsageError(message) from None


def _tls(certificate: Path | None, key: Path | None) -> Tls | None:
    if not (certificate and key):
        if certificate or key:
            raise click.UsageError("give --tls-cert and --tls-key together; they may name the same file")
        return None
    try:
        (tls := Tls(certificate, key)).check()
    except OSError as error:
        raise click.ClickException(f"cannot serve HTTPS: {error}") from error
    return tls


def _refuse_settings_of_fixed_engines(settings: dict[str, Any]) -> None:
    """The other settings of engines are also for those of the models in the database."""
    usual = {"ray_address": None, "draft_model": None, "block_size": DEFAULTS.block_size} | asdict(
        PoolConfig()
    )
    if unused := [name for name, value in usual.items() if settings[name] != value]:
        raise click.UsageError(
            f"--{unused[0].replace('_', '-')} is for an engine in the settings; add --model"
        )


def _gateway_config(settings: dict[str, Any]) -> GatewayConfig:
    if settings["workers"] > 1 and not settings["redis_url"]:
        raise click.UsageError(
            "more than one worker needs --redis-url: without Redis each would count limits and credit "
            "by itself, and tenants could spend more than they may"
        )
    if math.isnan(settings["cache_share"]):
        raise click.UsageError("--cache-share must be a number from 0 to 1")
    if settings["otlp_endpoint"]:
        settings["otlp_endpoint"] = checked_http_url(settings["otlp_endpoint"], "--otlp-endpoint")
    settings["database_url"] = resolve_database_url(settings["database_url"], settings["data_dir"])
    admin_key = given_secret("admin_key")
    settings["encryption_key"] = cipher_of(settings["data_dir"]).given
    return GatewayConfig(**settings, admin_key_hash=hash_secret(admin_key) if admin_key else None)
