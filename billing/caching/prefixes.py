"""Salted hashes that identify a prompt's prefixes, and say nothing of its text.

Unlike the engine's block hashes they do not depend on the weights, so a lease outlives a change of those.
"""

import hashlib
from array import array
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, Self

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

HASH_LENGTH = 12
"""Characters in a hash: 72 bits, in Base64."""

_BYTES = HASH_LENGTH * 3 // 4
_BLOCKS_IN_A_RUN = 32
_RUNS = "block hashes"

_in_order = msgspec.json.Encoder(order="sorted")


class HashMemory(Protocol):
    """Keeps hashes for the next prompt that begins in the same way."""

    def get(self, kind: str, source: bytes) -> bytes | None: ...
    def put(self, kind: str, source: bytes, result: bytes) -> None: ...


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
    token_ids: Sequence[int],
    salt: bytes,
    model: str,
    block_size: int,
    images: Mapping[int, bytes] | None = None,
    memory: HashMemory | None = None,
) -> str:
    """`images` identifies those that begin in each block, by its index. Their token ids are all alike.

    Ending a hash costs far more than going on with one. So a run of blocks is first hashed in one piece, and
    that digest, which covers the salt and all that came before, finds the run's hashes in `memory`.
    """
    tokens, step = array("I", token_ids).tobytes(), block_size * array("I").itemsize
    count, running, images = len(tokens) // step, _begun(salt), images or {}
    runs_with_images = {index // _BLOCKS_IN_A_RUN for index in images}

    def blocks(indexes: range) -> list[bytes]:
        return [tokens[at * step : (at + 1) * step] + images.get(at, b"") for at in indexes]

    hashes = [_chain(running, [msgspec.json.encode(["blocks", model, block_size])])]
    for number, first in enumerate(range(0, count, _BLOCKS_IN_A_RUN)):
        run = range(first, min(first + _BLOCKS_IN_A_RUN, count))
        if memory is None or len(run) < _BLOCKS_IN_A_RUN or number in runs_with_images:
            hashes.append(_chain(running, blocks(run)))
            continue
        before = running.copy()
        running.update(tokens[run.start * step : run.stop * step])
        if (known := memory.get(_RUNS, digest := running.digest())) is None:
            memory.put(_RUNS, digest, known := _chain(before, blocks(run)))
        hashes.append(known)
    return b"".join(hashes).decode()


def message_hashes_of(messages: Iterable[Mapping[str, object]], salt: bytes) -> str:
    return _chain(_begun(salt), map(_in_order.encode, messages)).decode()


def _begun(salt: bytes) -> "hashlib._Hash":
    return hashlib.sha256(hashlib.sha256(salt).digest())


def _chain(running: "hashlib._Hash", parts: Iterable[bytes]) -> bytes:
    """Adds each part to `running`, and returns the hash after each."""
    digests = []
    for part in parts:
        running.update(part)
        digests.append(running.digest()[:_BYTES])
    return b64encode(b"".join(digests))
