"""From a stored model's `source` and `settings` to its engine's config."""

import difflib
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from saltgate.billing.caching.repository import last_to_end
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import located
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models.schemas import EngineSpec
from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.plans import Plan
from saltgate.engine.pooling.plan import PoolingPlan

_TierTokens = Annotated[int, Meta(ge=0, le=10**12)]


class _Sizes(Struct):
    """Without a `memory_share` an engine takes half, which leaves room for new weights beside it."""

    ram_cache_tokens: _TierTokens | None
    disk_cache_tokens: _TierTokens | None
    memory_share: Annotated[float, Meta(gt=0, le=1)] = 0.5


_OF_THE_SERVER = {"model", "tiers", "weights_dir", "has_peers", "host_share", "weight_bytes_to_come"}
SETTING_NAMES = sorted({*EngineConfig.__struct_fields__, *_Sizes.__struct_fields__} - _OF_THE_SERVER)


def engine_config(spec: EngineSpec, defaults: EngineConfig) -> EngineConfig:
    """`defaults` come from the server's own settings."""
    for name in spec.settings.keys() - SETTING_NAMES:
        close = difflib.get_close_matches(name, SETTING_NAMES, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(SETTING_NAMES)}."
        raise InvalidInputError(f"An engine has no setting {name[:100]!r}; {hint}", param="settings")
    values = msgspec.to_builtins(defaults) | {"model": spec.source}
    if "draft_model" in spec.settings:
        values["speculative"] = None
    inherited = {
        "ram_cache_tokens": defaults.tiers.ram_tokens,
        "disk_cache_tokens": defaults.tiers.disk_tokens,
    }
    try:
        sizes = msgspec.convert(inherited | spec.settings, _Sizes, strict=False)
        tiers = {"ram_tokens": sizes.ram_cache_tokens, "disk_tokens": sizes.disk_cache_tokens}
        own = spec.settings | {"tiers": tiers, "memory_share": sizes.memory_share}
        return msgspec.convert(values | own, EngineConfig, strict=False)
    except msgspec.ValidationError as error:
        problem, name = located(error)
        raise InvalidInputError(f"'settings.{name}': {problem}.", param="settings") from None
    except ModelError as error:
        raise InvalidInputError(f"'settings': {error}.", param="settings") from None


async def check_leases_hold(tx: Transaction, name: str, config: EngineConfig, plan: Plan) -> None:
    """Refuse a block size or a kind of cache with which tenants would lose leases that they paid for."""
    if not (lease := await last_to_end(tx, name)):
        return
    prefix, until = lease[0], f"until {lease[1]:%Y-%m-%d %H:%M} UTC"
    if isinstance(plan, PoolingPlan):
        problem = f"{until}, which a model for {plan.kind} cannot serve; give it another name"
    elif prefix.block_size != config.block_size:
        problem = f"with --block-size {prefix.block_size} {until}; keep that size until then"
    elif "state" in plan.cache_kinds and not prefix.snapshot_tokens:
        problem = f"{until}, which a model with running state cannot serve; give it another name"
    else:
        return
    raise ConflictError(f"{name} has cache leases {problem}, or end them with `saltgate cache purge`")
