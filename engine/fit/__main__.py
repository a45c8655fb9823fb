"""Reads the configs of a host's models from standard input, and prints their refusal or null, as JSON."""

import sys

import msgspec

from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.fit.check import Fit, fits_together
from saltgate.engine.fit.model import PlannedModel


def _refusal(configs: list[EngineConfig]) -> str | None:
    alone = []
    for config in configs:
        try:
            alone.append(Fit.here(PlannedModel.of(config).checked()))
        except ModelError as error:
            return f"{config.model}: {error}"
    # Other settings for the largest are the most likely to help.
    fits = sorted(fits_together(alone), key=lambda fit: -fit.model.plan.weight_bytes("none", 2))
    return next(filter(None, (one.refusal() for one in fits)), None)


refusal = _refusal(msgspec.json.decode(sys.stdin.buffer.read(), type=list[EngineConfig]))
sys.stdout.buffer.write(msgspec.json.encode(refusal))
