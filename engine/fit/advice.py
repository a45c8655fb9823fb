"""Finds settings with which a model would fit, by sizing it with each."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.fit.host import Host
from saltgate.engine.fit.model import PlannedModel
from saltgate.engine.fit.need import Need
from saltgate.engine.fit.needs import Needs
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.offloading.budget import GIB

Change = dict[str, Any]
"""Settings by their names."""

_USABLE = 0.95  # of what is free, since that varies and the sizes leave small things out
_MOST_STAGES = 32
_LEAST_TOKENS = 256
# Values of two significant digits, from 0.0001 to 9,900.
_OFFLOADS = [round(digits * 10**power, 7) for power in range(-5, 3) for digits in range(10, 100)]


class Adviser:
    """`counted` picks the needs that must be met, out of those that a `Needs` has."""

    def __init__(
        self, model: PlannedModel, host: Host, stage: int | None, counted: Callable[[Needs], list[Need]]
    ) -> None:
        self._model, self._host, self._stage, self._counted = model, host, stage, counted
        self._devices = host.gpus.count if host.gpus else 1

    def remedies(self) -> list[str]:
        """Each is enough alone. A quantization is added to the others only where none would do without."""
        quantized = [{"quantization": one} for one in self._narrower_formats()]
        alone = [one for one in quantized if self._fits(one)][:1] + self._beside({})
        found = alone or next(filter(None, map(self._beside, quantized)), [])
        remedies = list(map(_flags, found))
        if self._stage is not None or all("cpu_offload_gb" in one for one in found):
            spread = next(filter(None, map(self._on_more_hosts, [{}, *quantized])), None)
            if spread:
                hosts = spread["pipeline_parallel_size"]
                remedies.append(f"{_flags(spread)} on a Ray cluster of {hosts} hosts like this one")
        return remedies

    def _narrower_formats(self) -> list[str]:
        model = self._model
        takes_int4 = isinstance(model.plan, ModelPlan) or model.own_format == "int4"
        return [one for one in ("int8", "int4")[: 1 + takes_int4] if one != model.config.quantization]

    def _beside(self, base: Change) -> list[Change]:
        """Changes that are each enough together with `base`."""
        if not isinstance(self._model.plan, ModelPlan):
            return []
        splits = self._among_ranks(base), self._among_stages(base)
        # Where no split is enough, all of the host's GPUs still leave the least to offload.
        takes_all = self._devices > 1 and self._stage is None and not any(splits)
        offloaded = self._offloaded(base | self._split_into(self._most_ranks, 1) if takes_all else base)
        return [one for one in (*splits, offloaded, self._with_less_cache(base)) if one]

    @property
    def _most_ranks(self) -> int:
        plan = self._model.plan
        assert isinstance(plan, ModelPlan)
        return max(one for one in range(1, self._devices + 1) if not plan.why_not_split(one))

    def _among_ranks(self, base: Change) -> Change | None:
        return self._first_split(base, ((ranks, 1) for ranks in range(2, self._devices + 1)))

    def _among_stages(self, base: Change) -> Change | None:
        """On the fewest of this host's GPUs, and with as few stages as those allow."""
        counts = range(2, self._devices + 1)
        return self._first_split(
            base, ((count // stages, stages) for count in counts for stages in counts if count % stages == 0)
        )

    def _first_split(self, base: Change, splits: Iterable[tuple[int, int]]) -> Change | None:
        if self._stage is not None:  # the host's other GPUs may be other stages'
            return None
        return next(filter(self._fits, (base | self._split_into(*one) for one in splits)), None)

    def _on_more_hosts(self, base: Change) -> Change | None:
        if not isinstance(self._model.plan, ModelPlan):
            return None
        for stages in range(2, _MOST_STAGES + 1):
            change = base | self._split_into(self._most_ranks, stages)
            if all(self._fits(change, stage) for stage in reversed(range(stages))):
                return change | {"pipeline_parallel_size": stages}
        return None

    def _split_into(self, ranks: int, stages: int) -> Change:
        wanted = {
            "tensor_parallel_size": ranks,
            "pipeline_parallel_size": stages,
            "pipeline_layer_partition": None,
        }
        return {name: value for name, value in wanted.items() if value != getattr(self._model.config, name)}

    def _offloaded(self, base: Change) -> Change | None:
        most = Needs(
            self._model, replace(self._config(base), cpu_offload_gb=0), self._host, self._stage
        ).most_offloaded
        changes = [base | {"cpu_offload_gb": one} for one in _OFFLOADS if one * GIB <= most]
        # More of it only helps the device, whose need comes first. It may be too much for RAM or disk.
        least = _first(changes, lambda change: self._fits(change, only_devices=True))
        return least if least and self._fits(least) else None

    def _with_less_cache(self, base: Change) -> Change | None:
        config = self._model.config
        if not (asked := config.kv_cache_tokens or config.max_model_len):
            return None

        def change(tokens: int) -> Change:
            names = ("max_model_len", "kv_cache_tokens")
            return base | {name: tokens for name in names if (getattr(config, name) or 0) > tokens}

        step = config.block_size * -(-_LEAST_TOKENS // config.block_size)
        tokens = _first(range((asked - 1) // step * step, 0, -step), lambda one: self._fits(change(one)))
        return change(tokens) if tokens else None

    def _config(self, change: Change) -> EngineConfig:
        return replace(self._model.config, **change)

    def _fits(self, change: Change, stage: int | None = None, *, only_devices: bool = False) -> bool:
        config, model = self._config(change), self._model
        is_split = config.tensor_parallel_size * config.pipeline_parallel_size > 1
        if is_split and config.quantization == "int4" and not model.has_int4:
            return False  # it would first be calibrated whole, on one device
        try:
            needs = self._counted(Needs(model, config, self._host, self._stage if stage is None else stage))
        except ModelError:
            return False
        return all(_is_met(one) for one in needs if one.kind == "device" or not only_devices)


def _is_met(need: Need) -> bool:
    return not need.prevents_start if need.kind == "disk" else need.total <= need.free * _USABLE


def _first(choices: Sequence[Any], is_enough: Callable[[Any], bool]) -> Any:
    """The first that is enough, where all after it are too, or else `None`."""
    index = bisect_left(choices, True, key=is_enough)
    return choices[index] if index < len(choices) else None


def _flags(change: Change) -> str:
    flags = {f"--{name.replace('_', '-')}": value for name, value in change.items()}
    return " ".join(
        f"{flag} {value}" if value is not None else f"and no {flag}" for flag, value in flags.items()
    )
