"""Names for a prompt's prefixes. They are salted hashes, and say nothing of its text.

They owe nothing to the weights, unlike the engine's, so a lease outlives a change of those.
"""

import hashlib
from array import array
from base64 import b64encode
from collections.abc import Iterable, Mapping
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

WIDTH = 12
"""Characters in a fingerprint: 72 bits, in Base64."""

_BYTES = WIDTH * 3 // 4


class Prefix(Struct, frozen=True):
    """Whole blocks of a prompt.

    `trail` has a fingerprint for the first 0, 1, 2 and so on of them, and `messages` one for the first 1, 2
    and so on of its messages. `epoch` is the tenant's, and rises when its cache is purged. If the model
    resumes only from snapshots, each takes the room of `snapshot_tokens`.
    """

    tenant_id: str
    epoch: int
    model: str
    block_size: int
    trail: str
    messages: str = ""
    snapshot_tokens: int = 0

    @property
    def tokens(self) -> int:
        return (len(self.trail) // WIDTH - 1) * self.block_size

    @property
    def message_count(self) -> int:
        return len(self.messages) // WIDTH

    def fingerprint(self, offset: int) -> str:
        return fingerprint_at(self.trail, offset // self.block_size)

    def up_to(self, offset: int, messages: int = 0) -> Self:
        trail = self.trail[: (offset // self.block_size + 1) * WIDTH]
        return replace(self, trail=trail, messages=self.messages[: messages * WIDTH])


def fingerprint_at(trail: str, index: int) -> str:
    return trail[index * WIDTH : (index + 1) * WIDTH]


def trail_of(token_ids: list[int], salt: bytes, model: str, block_size: int) -> str:
    tokens, step = array("I", token_ids).tobytes(), block_size * array("I").itemsize
    blocks = (tokens[stop - step : stop] for stop in range(step, len(tokens) + 1, step))
    return _chain(salt, [msgspec.json.encode(["blocks", model, block_size]), *blocks])


def fingerprints_of(messages: Iterable[Mapping[str, object]], salt: bytes) -> str:
    return _chain(salt, (msgspec.json.encode(message, order="sorted") for message in messages))


def _chain(salt: bytes, parts: Iterable[bytes]) -> str:
    running, digests = hashlib.sha256(hashlib.sha256(salt).digest()), []
    for part in parts:
        running.update(part)
        digests.append(running.digest()[:_BYTES])
    return b64encode(b"".join(digests)).decode()
