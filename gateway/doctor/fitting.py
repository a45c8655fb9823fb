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
    alone = {}
    for name, config in configs.items():
        try:
            model = PlannedModel.of(config)
        except ModelError as error:
            yield Finding("FAIL", f"kernels of {name}", f"{error}; change --device, --kernels or the formats")
            continue
        yield from _kernels(name, model)
        try:
            alone[name] = Fit.here(model.checked())
        except ModelError as error:
            yield Finding("FAIL", f"start of {name}", str(error))
    for name, fit in zip(alone, fits_together(list(alone.values())), strict=True):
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
        if short := [one for one in fit.needs if one.missing]:
            return Finding("warn", subject, f"{described(short)}; a start is still tried")
        return Finding("ok", subject, f"it fits: {described(fit.needs)}")
    # A running server holds memory, and the disk for its offloaded weights. It has no download left to make.
    lasting = (
        one for one in replace(fit, host=fit.host.idle()).needs if one.kind != "disk" or fit.model.downloads
    )
    if any(one.prevents_start for one in lasting):
        return Finding("FAIL", subject, refusal)
    return Finding("warn", subject, f"unless this server is what takes the room now, {refusal}")
