"""How each model would run on this host, and whether all of them fit it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.fit.check import Fit, fits_together
from saltgate.engine.fit.model import PlannedModel
from saltgate.engine.fit.need import described
from saltgate.gateway.doctor.findings import Finding


def check_fit(configs: Mapping[str, EngineConfig]) -> Iterator[Finding]:
    models = {}
    for name, config in configs.items():
        try:
            model = PlannedModel.of(config)
        except ModelError as error:
            yield Finding("FAIL", f"kernels of {name}", f"{error}; change --device, --kernels or the formats")
            continue
        yield from _kernels(name, model)
        try:
            models[name] = model.checked()
        except ModelError as error:
            yield Finding("FAIL", f"tokenizer of {name}", str(error))
    for name, fit in zip(models, fits_together(list(models.values())), strict=True):
        yield _size(f"size of {name}", fit)


def _kernels(name: str, model: PlannedModel) -> Iterator[Finding]:
    placement = model.placement
    if placement.gpu_problem:
        yield Finding("warn", f"GPU of {name}", f"there is one, but it is not used: {placement.gpu_problem}")
    kernels = placement.kernels.description
    yield Finding(
        "warn" if "(slow:" in kernels else "ok", f"kernels of {name}", f"{placement.device.type}, {kernels}"
    )


def _size(subject: str, fit: Fit) -> Finding:
    if not (refusal := fit.refusal()):
        return Finding("ok", subject, f"it fits: {described(fit.needs)}")
    if replace(fit, host=fit.host.idle()).refusal(advises=False):
        return Finding("FAIL", subject, refusal)
    return Finding("warn", subject, f"unless this server is what takes the memory now, {refusal}")
