from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

SEPARATOR = -1
TOKENS_FOR_A_SALT = 2**16
TOKENS_FOR_AN_OWNER = 2**17
MOST_SALTS_FOR_AN_OWNER = 256
MOST_OWNERS = 64

Text = NDArray[np.int32]

_NOTHING: Text = np.empty(0, np.int32)


class History:
    """Each salt's latest replies, in 32 MiB at most. An owner that sends more displaces only its own."""

    def __init__(self) -> None:
        self._owners: OrderedDict[str, OrderedDict[bytes, Text]] = OrderedDict()  # the least recent first

    def of(self, owner: str, salt: bytes) -> Text:
        return self._owners[owner].get(salt, _NOTHING) if owner in self._owners else _NOTHING

    def add(self, owner: str, salt: bytes, tokens: list[int]) -> None:
        salts = self._owners[owner] = self._owners.pop(owner, OrderedDict())
        joined = np.concatenate([salts.pop(salt, _NOTHING), np.array([*tokens, SEPARATOR], np.int32)])
        salts[salt] = joined[-TOKENS_FOR_A_SALT:].copy()
        while len(salts) > MOST_SALTS_FOR_AN_OWNER or sum(map(len, salts.values())) > TOKENS_FOR_AN_OWNER:
            salts.popitem(last=False)
        if len(self._owners) > MOST_OWNERS:
            self._owners.popitem(last=False)

    def forget(self, owner: str) -> None:
        self._owners.pop(owner, None)
