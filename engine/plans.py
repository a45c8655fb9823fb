"""A model of any kind, as far as it can be known and checked without its weights."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.checkpoints.modules import ModelKind
from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.models.families import check_generator, read_plan
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.models.stages import stage_layers
from saltgate.engine.pooling.plan import PoolingPlan, read_pooling_plan
from saltgate.engine.pooling.settings import pooling_config

if TYPE_CHECKING:
    from saltgate.engine.pooling.tokenizer import InputTokenizer
    from saltgate.engine.text.tokenizer import Tokenizer

Plan = ModelPlan | PoolingPlan


def locate(model: str, *, weights: bool = True) -> Checkpoint:
    """Finds or downloads a model. One that cannot be served is refused before its weights are fetched."""
    return Checkpoint.locate(model, weights=weights, check=_check)


def _check(checkpoint: Checkpoint) -> None:
    if checkpoint.kind == "generation":
        check_generator(checkpoint)
    else:
        read_pooling_plan(checkpoint)
        checkpoint.require(checkpoint.folder / "tokenizer.json")


def plan_of(checkpoint: Checkpoint) -> Plan:
    return read_plan(checkpoint) if checkpoint.kind == "generation" else read_pooling_plan(checkpoint)


def kind_of(plan: Plan) -> ModelKind:
    return plan.kind if isinstance(plan, PoolingPlan) else "generation"


def tokenizer_of(checkpoint: Checkpoint) -> "Tokenizer | InputTokenizer":
    """Raises `ModelError` for one that cannot be opened."""
    # Imported here, since a server's supervisor needs only the plans.
    from saltgate.engine.pooling.tokenizer import InputTokenizer
    from saltgate.engine.text.tokenizer import Tokenizer

    return (Tokenizer if checkpoint.kind == "generation" else InputTokenizer)(checkpoint)


def config_for(plan: Plan, config: EngineConfig, own: Collection[str]) -> EngineConfig:
    """What the model is to run with. Raises `ModelError` for settings that it would refuse on any machine.

    `own` names the settings that were given for this model, and not for all of a server's.
    """
    if isinstance(plan, PoolingPlan):
        return pooling_config(config, plan, own)
    plan.check_splits(config.tensor_parallel_size)
    stage_layers(plan, config)
    plan.context(config.max_model_len)
    size, cache = config.block_size, config.kv_cache_tokens
    if cache and cache // size * size < (needed := config.max_model_len or size):
        raise ModelError(
            f"the KV cache holds {cache // size * size} tokens in whole blocks, but one request may need "
            f"{needed}; raise kv_cache_tokens or lower max_model_len"
        )
    return config
