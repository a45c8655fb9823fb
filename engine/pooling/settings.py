"""Which of an engine's settings apply to an embedding or reranking model."""

from collections.abc import Collection

from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.pooling.plan import PoolingPlan

SETTINGS = (
    "device",
    "dtype",
    "kernels",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "quantization",
    "threads",
    "weights_dir",
)


def pooling_config(config: EngineConfig, plan: PoolingPlan, own: Collection[str]) -> EngineConfig:
    """`config` with only what applies to the model.

    The settings named in `own` were given for this very model, so one that does not apply raises
    `ModelError`. The rest are for all of a server's models, and are left to those that generate.
    """
    for name in sorted(set(own).difference(SETTINGS)):
        raise ModelError(
            f"{name} does not apply to a model for {plan.kind}, which takes {', '.join(SETTINGS)}"
        )
    length = config.max_model_len
    if length and length > plan.max_length and "max_model_len" in own:
        raise ModelError(f"max_model_len is {length}, but the model takes only {plan.max_length} tokens")
    if config.quantization == "int4" and plan.published_format != "int4":
        raise ModelError(
            f"int4 weights are fitted to text that the model writes, and a model for {plan.kind} writes "
            "none; give it int8 in its own settings, or use a published int4 checkpoint"
        )
    kept = {name: getattr(config, name) for name in SETTINGS}
    kept["max_model_len"] = length and min(length, plan.max_length)
    return EngineConfig(model=config.model, memory_share=config.memory_share, **kept)
