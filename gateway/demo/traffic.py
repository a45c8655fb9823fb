"""Makes up prompts, and when they are sent."""

import math
import random
from base64 import b64encode
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from billing.accounts.schemas import Caller
from billing.caching.prefixes import WIDTH
from gateway.demo.cast import Program

BLOCK_SIZE = 16

_BUSIEST_HOUR, _HOURS_OF_SPREAD = 14, 5
_WEEKEND_SHARE = 0.45


class Prompt(NamedTuple):
    """`trail` stands for its text, as it does for a real one."""

    at: datetime
    caller: Caller
    program: Program
    tokens: int
    trail: str
    output_tokens: int


def prompts_of(
    caller: Caller, program: Program, day: datetime, busyness: float, chance: random.Random
) -> Iterator[Prompt]:
    """Of the conversations that start on `day`."""
    shared = _trail(random.Random(program.key_name), program.shared_tokens // BLOCK_SIZE + 1)
    usual = program.conversations_a_day * busyness * (_WEEKEND_SHARE if day.weekday() >= 5 else 1)
    for _ in range(round(usual * chance.uniform(0.75, 1.25))):
        at = day + timedelta(hours=chance.gauss(_BUSIEST_HOUR, _HOURS_OF_SPREAD) % 24)
        tokens, trail = program.shared_tokens, shared
        for _ in range(_about(program.turns, chance)):
            tokens += _about(program.turn_tokens, chance)
            trail += _trail(chance, tokens // BLOCK_SIZE + 1 - len(trail) // WIDTH)
            output_tokens = _about(program.output_tokens, chance)
            yield Prompt(at, caller, program, tokens, trail, output_tokens)
            tokens += output_tokens
            at += timedelta(seconds=20 + _about(program.pause_seconds, chance))


def _about(usual: int, chance: random.Random) -> int:
    return math.ceil(usual * chance.lognormvariate(-0.1, 0.4))


def _trail(chance: random.Random, blocks: int) -> str:
    return b64encode(chance.randbytes(blocks * WIDTH * 3 // 4)).decode()
