"""Salted hashes that identify a prompt's prefixes, and say nothing of its text.

Unlike the engine's block hashes they do not depend on the weights, so a lease outlives a change of those.
"""

import hashlib
from array import array
from base64 import b64encode
from collections.abc import Iterable, Mapping
from typing import Self

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

HASH_LENGTH = 12
"""Characters in a hash: 72 bits, in Base64."""

_BYTES = HASH_LENGTH * 3 // 4


class Prefix(Struct, frozen=True):
    """The whole blocks of a prompt, as hashes joined into strings.

    `block_hashes` has a hash of its first 0, 1, 2 and so on blocks, and `messages` one of its first 1, 2 and
    so on messages. `epoch` is the tenant's, and rises when its cache is purged. If the model resumes only
    from snapshots, each counts as `snapshot_tokens` against quotas.
    """

    tenant_id: str
    epoch: int
    model: str
    block_size: int
    block_hashes: str = field(name="trail")  # its name in the database, the spool and Redis
    messages: str = ""
    snapshot_tokens: int = 0

    @property
    def tokens(self) -> int:
        return (len(self.block_hashes) // HASH_LENGTH - 1) * self.block_size

    @property
    def message_count(self) -> int:
        return len(self.messages) // HASH_LENGTH

    def hash_at(self, offset: int) -> str:
        return hash_at(self.block_hashes, offset // self.block_size)

    def up_to(self, offset: int, messages: int = 0) -> Self:
        block_hashes = self.block_hashes[: (offset // self.block_size + 1) * HASH_LENGTH]
        return replace(self, block_hashes=block_hashes, messages=self.messages[: messages * HASH_LENGTH])


def hash_at(block_hashes: str, index: int) -> str:
    return block_hashes[index * HASH_LENGTH : (index + 1) * HASH_LENGTH]


def block_hashes_of(
    token_ids: list[int], salt: bytes, model: str, block_size: int, images: Mapping[int, bytes] | None = None
) -> str:
    """`images` identifies those that begin in each block, by its index. Their token ids are all alike."""
    tokens, step = array("I", token_ids).tobytes(), block_size * array("I").itemsize
    blocks = [tokens[stop - step : stop] for stop in range(step, len(tokens) + 1, step)]
    for index, identity in (images or {}).items():
        if index < len(blocks):
            blocks[index] += identity
    return _chain(salt, [msgspec.json.encode(["blocks", model, block_size]), *blocks])


def message_hashes_of(messages: Iterable[Mapping[str, object]], salt: bytes) -> str:
    return _chain(salt, (msgspec.json.encode(message, order="sorted") for message in messages))


def _chain(salt: bytes, parts: Iterable[bytes]) -> str:
    running, digests = hashlib.sha256(hashlib.sha256(salt).digest()), []
    for part in parts:
        running.update(part)
        digests.append(running.digest()[:_BYTES])
    return b64encode(b"".join(digests)).decode()
