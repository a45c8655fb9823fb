"""How pipeline parallelism divides a model's layers among stages. It imports no torch.

The last stage also has the embeddings and the head, so a head that is tied to them is held once.
"""

from dataclasses import replace
from itertools import accumulate, pairwise

from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.models.plan import ModelPlan

_USUAL_CONTEXT = 256  # at which a layer's work is reckoned


def stage_layers(plan: ModelPlan, config: EngineConfig) -> list[range]:
    """Each stage's layers. Raises `ModelError` if the model cannot be divided as `config` asks."""
    stages, total, possible = config.pipeline_parallel_size, len(plan.layers), _possible_borders(plan)
    if stages > len(possible) + 1:
        raise ModelError(
            f"pipeline_parallel_size is {stages}, but this model's {total} layers make at most "
            f"{len(possible) + 1} stages"
        )
    if not (counts := config.layers_by_stage):
        borders = _balanced_borders(plan, possible, stages)
    elif sum(counts) != total:
        raise ModelError(f"pipeline_layer_partition has {sum(counts)} layers, but the model has {total}")
    else:
        borders = list(accumulate(counts[:-1]))
    for border in (one for one in borders if one not in possible):
        raise ModelError(
            f"pipeline_layer_partition begins a stage at layer {border}, which would part layers that share "
            f"a cache; a stage may begin at layer {', '.join(map(str, possible))}"
        )
    return [range(*bounds) for bounds in pairwise([0, *borders, total])]


def stage_plans(plan: ModelPlan, config: EngineConfig) -> list[ModelPlan]:
    """The part that each stage holds, for sizing."""
    *earlier, last = (
        replace(plan, layers=plan.layers[own.start : own.stop]) for own in stage_layers(plan, config)
    )
    return [*(replace(one, vocab_size=0, vision=None) for one in earlier), last]


def _possible_borders(plan: ModelPlan) -> list[int]:
    """The layers at which a stage may begin: those from which on none uses an earlier layer's cache."""
    owners = [at - one.mixer.cache.layers_back for at, one in enumerate(plan.layers)]
    return [at for at in range(1, len(owners)) if min(owners[at:]) >= at]


def _balanced_borders(plan: ModelPlan, possible: list[int], stages: int) -> list[int]:
    """The borders that divide a token's work most evenly, which is by the least sum of squares."""
    work = [replace(plan, layers=(one,), vocab_size=0).multiplications(_USUAL_CONTEXT) for one in plan.layers]
    work[-1] += plan.vocab_size * plan.hidden_size
    before = list(accumulate(work, initial=0))
    best: dict[int, tuple[int, list[int]]] = {0: (0, [])}  # by the layer at which the stages so far end
    for _ in range(stages):
        best = {
            stop: min(
                (cost + (before[stop] - before[start]) ** 2, [*stops, stop])
                for start, (cost, stops) in best.items()
                if start < stop
            )
            for stop in (*possible, len(work))
            if stop > min(best)
        }
    return best[len(work)][1][:-1]
