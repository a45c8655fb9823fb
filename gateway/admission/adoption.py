"""Keeps a shard from being used on a server that may lack some of its writes.

A replica that was promoted, or a server that restarted from disk, has a state that looks whole. So the state
names a script, unlike any other, that was loaded into the process which wrote it: Redis neither replicates
nor saves its cache of scripts, and any user may ask what is in it. A state from another process is emptied,
and then rebuilt as any emptied one is.
"""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files

from redis.exceptions import RedisError

from saltgate.gateway.redis_servers.pipeline import Pipeline
from saltgate.gateway.redis_servers.url import FAILURES

_ADOPT = (files("saltgate.gateway.admission") / "lua" / "adoption.lua").read_text("utf-8")
_MOST_TRIES = 4
_FIRST_SLOT = 8  # among the fields of CLUSTER NODES


class Adoption:
    """What one worker knows of whose a shard's state is. `mark` names the script that it last found there."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.mark = b""
        self._keys = keys
        self._replaced: set[bytes] = set()  # a former primary that is failed back to still has its own

    async def adopt(self, server: Pipeline, moved_from: Pipeline | None) -> str:
        """Make the state safe to use with this server process, and return its identity.

        `moved_from` is the node that has just redirected this worker here.
        """
        for _ in range(_MOST_TRIES):
            mark, identity = await server.call("HMGET", self._keys[0], "server", "identity")
            may_be_whole = bool(mark and identity) and mark not in self._replaced
            if may_be_whole and await _has_script(server, mark):
                self._replaced |= {self.mark} - {mark}
                self.mark = mark
                return str(identity.decode())
            is_whole = bool(may_be_whole and moved_from and await _has_handed_over(moved_from, mark))
            own_mark = await server.call("SCRIPT", "LOAD", f"return '{secrets.token_hex(16)}'")
            values = mark or "", own_mark, secrets.token_hex(8), int(is_whole)
            await server.call("EVAL", _ADOPT, len(self._keys), *self._keys, *values)
        raise RedisError("it does not keep the scripts that it is given")


async def _has_script(server: Pipeline, sha: bytes) -> bool:
    return bool((await server.call("SCRIPT", "EXISTS", sha))[0])


async def _has_handed_over(source: Pipeline, mark: bytes) -> bool:
    """Whether the state's writer still serves other slots. Then this one was moved, which loses nothing."""
    with suppress(*FAILURES):
        nodes = (line.split() for line in (await source.call("CLUSTER", "NODES")).splitlines())
        has_slots = any(fields[2] == b"myself,master" and fields[_FIRST_SLOT:] for fields in nodes)
        return has_slots and await _has_script(source, mark)
    return False
