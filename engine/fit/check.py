"""The verdict on a model: what it needs here, and if that is too much, what would do."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.fit.advice import Adviser
from saltgate.engine.fit.host import Host
from saltgate.engine.fit.model import PlannedModel
from saltgate.engine.fit.need import Need, described
from saltgate.engine.fit.needs import Needs

_FOR_DISK = "make room on that disk, or put HF_HOME or --weights-dir on another"


@dataclass
class Fit:
    """A model on a host, or only its `stage`. `others` has what other models take there, by place.

    Making one raises `ModelError` for settings that the model cannot have on this host.
    """

    model: PlannedModel
    host: Host
    stage: int | None = None
    others: Counter[str] = field(default_factory=Counter)

    @classmethod
    def here(cls, model: PlannedModel, stage: int | None = None) -> Self:
        return cls(model, Host.measure(model.placement.device), stage)

    def __post_init__(self) -> None:
        self.needs = self._with_others(Needs(self.model, self.model.config, self.host, self.stage))

    def refusal(self, *, advises: bool = True) -> str | None:
        """One line on what is missing and what would do, or `None` if it fits."""
        if not (short := [one for one in self.needs if one.prevents_start]):
            return None
        lacks_disk = any(one.kind == "disk" for one in short)
        # Of a pipeline's GPUs, it tells only of the one that lacks most.
        devices = sorted((one for one in short if one.kind == "device"), key=lambda one: one.missing)
        told = devices[-1:] + [one for one in short if one.kind != "device"]
        clauses = [f"{self.model.config.model} does not fit: {described(told)}"]
        if advises and any(one.kind != "disk" for one in short):
            clauses.append(self._advice(counts_disks=not lacks_disk))
        return "; ".join(clauses + [_FOR_DISK] * lacks_disk)

    def _advice(self, *, counts_disks: bool) -> str:
        def counted(needs: Needs) -> list[Need]:
            return [one for one in self._with_others(needs) if counts_disks or one.kind != "disk"]

        if remedies := Adviser(self.model, self.host, self.stage, counted).remedies():
            return f"it would fit {'' if counts_disks else 'in memory '}with " + ", or with ".join(remedies)
        is_shared = self.others or self.model.config.weight_bytes_to_come
        return "free some memory, or " + ("serve fewer models" if is_shared else "choose a smaller model")

    def _with_others(self, needs: Needs) -> list[Need]:
        return [
            replace(one, parts=one.parts | {"the other models": taken})
            if (taken := self.others[one.place])
            else one
            for one in needs.all()
        ]


def check_fit(config: EngineConfig, stage: int | None = None, *, advises: bool = True) -> None:
    """Raises `ModelError` for a model that is not supported or will not fit, and fetches no weights.

    With a `stage`, only that one is on this host. Unless it `advises`, it suggests no other settings.
    """
    model = PlannedModel.of(config).checked()
    if refusal := Fit.here(model, stage).refusal(advises=advises):
        raise ModelError(refusal)


def fits_together(alone: Sequence[Fit]) -> list[Fit]:
    """The fit of each beside all the others. They share RAM and disks, and have their own shares of a GPU."""
    taken = [
        Counter(
            {need.place: sum(need.parts.values()) - need.optional for need in fit.needs if need.is_shared}
        )
        for fit in alone
    ]
    return [replace(fit, others=sum(taken, Counter()) - own) for fit, own in zip(alone, taken, strict=True)]
