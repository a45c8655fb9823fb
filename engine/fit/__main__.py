"""Reads the configs of a host's models from standard input, and prints their refusal or null, as JSON."""

import sys

import msgspec

from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.fit.check import fits_together
from saltgate.engine.fit.model import PlannedModel

try:
    configs = msgspec.json.decode(sys.stdin.buffer.read(), type=list[EngineConfig])
    fits = fits_together([PlannedModel.of(one).checked() for one in configs])
    # Other settings for the largest are the most likely to help.
    fits.sort(key=lambda fit: fit.model.plan.weight_bytes("none", 2), reverse=True)
    refusal = next(filter(None, (one.refusal() for one in fits)), None)
except ModelError as error:
    refusal = str(error)
sys.stdout.buffer.write(msgspec.json.encode(refusal))
