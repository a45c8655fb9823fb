"""Decode speed under a JSON schema, over the same engine's without one. Exits 1 if it is below 0.85."""

import os
import statistics
import time

import click

from saltgate.engine.config import EngineConfig
from saltgate.engine.core.loop import EngineCore
from saltgate.engine.grammar.source import grammars_for
from saltgate.engine.llm import load_engine
from saltgate.engine.messages import Delta, Generate
from saltgate.engine.sampling_params import SamplingParams
from saltgate.engine.text.chat import Chat, JsonAnswer
from saltgate.gateway.config import DEFAULT_MODEL

TARGET = 0.85
OUTPUT_TOKENS = 64

_FIELDS = {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer"}, "job": {"type": "string"}}
_PERSON = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_CHAT = Chat(
    [{"role": "user", "content": "Invent a hundred people."}],
    answer=JsonAnswer({"type": "array", "items": _PERSON, "minItems": 100}, "schema"),
)


def decode_speed(core: EngineCore, streams: int, *, guided: bool) -> float:
    """Tokens a second over all streams, from the first token on."""
    encoded = core.tokenizer.encode_chat_at(_CHAT, [], core.info.max_model_len)
    grammar = grammars_for(_CHAT, encoded.layout)[0].source if guided else None
    sampling = SamplingParams(
        n=streams, max_tokens=OUTPUT_TOKENS, temperature=1, seed=1, ignore_eos=not guided
    )
    core.add(Generate("benchmark", encoded.token_ids, sampling, os.urandom(32), grammar=grammar))
    arrivals = []
    while core.request_count:
        events = core.step()
        arrivals += [time.perf_counter() for event in events if isinstance(event, Delta)]
    if len(arrivals) != streams * OUTPUT_TOKENS:
        raise SystemExit(f"only {len(arrivals)} tokens were made")
    return (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A hub id or a folder.")
@click.option("--rounds", type=click.IntRange(1, 50), default=5, show_default=True)
def main(model: str, rounds: int) -> None:
    core, ratios = load_engine(EngineConfig(model=model)), []
    for streams in (1, 16):
        # They take turns, so that noise on the machine falls on both alike. The first round warms up.
        _, *runs = (
            [decode_speed(core, streams, guided=on) for on in (False, True)] for _ in range(rounds + 1)
        )
        free, guided = (statistics.median(speeds) for speeds in zip(*runs, strict=True))
        ratios.append(guided / free)
        print(f"{streams:2} streams: {free:6.1f} tokens/s free, {guided:6.1f} guided, {ratios[-1]:.2f}")
    raise SystemExit(min(ratios) < TARGET)


if __name__ == "__main__":
    main()
