"""A request's sampling settings, completed from the checkpoint's generation config."""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Self

import msgspec

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.errors import ModelError
from saltgate.engine.sampling_params import SamplingParams


class Distribution(msgspec.Struct, frozen=True):
    """The settings that a checkpoint can give defaults for. As they stand here, they change nothing."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True, slots=True)
class SamplingPlan:
    params: SamplingParams
    distribution: Distribution
    seed: int
    end_token_ids: frozenset[int]

    @property
    def counts_its_reply(self) -> bool:
        return bool(self.params.presence_penalty or self.params.frequency_penalty)

    @property
    def has_penalties(self) -> bool:
        return self.counts_its_reply or self.distribution.repetition_penalty != 1

    def noise(self, choice: int, position: int, purpose: str) -> float:
        """A uniform number in [0, 1) that does not depend on who else is in the batch."""
        digest = hashlib.blake2b(f"{self.seed} {choice} {position} {purpose}".encode(), digest_size=8)
        return (int.from_bytes(digest.digest()) >> 11) / 2**53


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    distribution: Distribution
    eos_token_ids: frozenset[int]

    @classmethod
    def load(cls, checkpoint: Checkpoint, tokenizer_eos: int | None) -> Self:
        generation = checkpoint.read_json("generation_config.json")
        given = {name: value for name, value in generation.items() if value is not None}
        if given.get("do_sample") is False:
            given["temperature"] = 0
        config = checkpoint.read_json("config.json")
        sources = given, config, config.get("text_config") or {}
        listed = next((one["eos_token_id"] for one in sources if one.get("eos_token_id") is not None), None)
        eos = [*(listed if isinstance(listed, list) else [listed]), tokenizer_eos]
        try:
            distribution = msgspec.convert(given, Distribution)
            SamplingParams(**msgspec.structs.asdict(distribution))
            eos_token_ids = msgspec.convert([token for token in eos if token is not None], frozenset[int])
        except ValueError as error:
            raise ModelError(f"generation_config.json in {checkpoint.folder}: {error}") from error
        return cls(distribution, eos_token_ids)

    def plan(self, params: SamplingParams) -> SamplingPlan:
        asked = {name: getattr(params, name) for name in Distribution.__struct_fields__}
        overrides = {name: value for name, value in asked.items() if value is not None}
        eos = frozenset() if params.ignore_eos else self.eos_token_ids
        return SamplingPlan(
            params=params,
            distribution=msgspec.structs.replace(self.distribution, **overrides),
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            end_token_ids=eos.union(params.stop_token_ids),
        )
