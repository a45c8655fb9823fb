"""The settings of engines on Ray."""

from dataclasses import asdict

import click

from billing.pools.schemas import MOST_REPLICAS
from gateway.backends.pool.config import PoolConfig
from gateway.cli.settings import setting, together
from gateway.server.pools.reach import head_of

pool_settings = together(
    setting(
        "--ray-address",
        help="Runs the engines on this Ray cluster: its head's HOST:PORT from a node, or ray://HOST:10001.",
        show_default="engines run here",
    ),
    setting(
        "--replicas",
        type=click.IntRange(1, MOST_REPLICAS),
        default=PoolConfig.replicas,
        help="Of each model, on Ray.",
    ),
    setting(
        "--prefill-replicas",
        type=click.IntRange(0, MOST_REPLICAS),
        default=PoolConfig.prefill_replicas,
        help="Further replicas that only read prompts, so that streams keep their pace.",
    ),
    setting(
        "--prefill-min-tokens",
        type=click.IntRange(1, 10**9),
        default=PoolConfig.prefill_min_tokens,
        help="A prompt with fewer to compute, and no lease, goes straight to the replica that replies.",
    ),
    setting(
        "--transfer-deadline-ms",
        type=click.IntRange(1, 600_000),
        default=PoolConfig.transfer_deadline_ms,
        help="Blocks that take longer to come from another replica are computed instead.",
    ),
)


def checked_pools(ray_address: str | None, pools: dict[str, PoolConfig]) -> dict[str, PoolConfig]:
    if ray_address:
        head_of(ray_address)
        return pools
    for pool in pools.values():
        if unused := asdict(pool).items() - asdict(PoolConfig()).items():
            flag = min(unused)[0].replace("_", "-")
            raise click.UsageError(f"--{flag} is for engines on Ray; add --ray-address")
    return {}
