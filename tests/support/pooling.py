"""An engine whose model gives each input its first token and its length."""

import numpy as np

from saltgate.engine.messages import Encode, Encoded, ModelInfo, SchedulingParams, TierTokens
from saltgate.engine.pooling.core import PoolingCore
from saltgate.engine.pooling.scheduler import InputScheduler

BROKEN = 999  # the first token of an input whose result is not a number
INFO = ModelInfo(512, 1000, "", 1, TierTokens(0, 0, 0), kind="embedding", dimensions=2)


class ScriptedPooling(PoolingCore):
    def __init__(self, budget=100, most_inputs=128, layers=1):
        super().__init__(INFO, InputScheduler(budget, most_inputs, layers), self._pool, normalizes=False)
        self.steps, self._layers = [], layers

    def _pool(self, inputs, second_starts, pauses):
        for _ in range(pauses * (self._layers - 1)):
            self.steps.append(inputs)
            yield None
        self.steps.append(inputs)
        yield np.array([[np.nan if one[0] == BROKEN else one[0], len(one)] for one in inputs], np.float32)


def encode(name, inputs, owner=None, **scheduling):
    return Encode(name, inputs, scheduling=SchedulingParams(owner or name, **scheduling))


def rows_of(events, name):
    """The request's results, which must have come in order."""
    rows = []
    for event in events:
        if isinstance(event, Encoded) and event.request_id == name:
            assert event.start == len(rows)
            rows += np.frombuffer(event.values, "<f4").reshape(event.count, -1).tolist()
    return rows
