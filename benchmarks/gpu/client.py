"""An engine with random weights, and the requests that are sent to it."""

import random
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from benchmarks.gpu.models import Model, RandomSource
from saltgate.engine.config import EngineConfig
from saltgate.engine.loading.loader import assemble
from saltgate.engine.messages import Delta, Failed, Finished, Generate, TokenLogprobs
from saltgate.engine.sampling_params import SamplingParams


class Client:
    """Drives the whole engine, from the scheduler to the text, without HTTP. A request that fails raises."""

    def __init__(self, model: Model, *, has_graphs: bool = True, **settings: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            model.write_checkpoint(Path(folder))
            defaults: dict[str, Any] = {"model": folder, "weights_dir": folder, "speculative": "off"}
            config = EngineConfig(**defaults | model.settings | settings)
            self.source = RandomSource(config)
            if not has_graphs:
                self.source.placement.kernels.most_recorded_rows = 0
            self.core = assemble(config, self.source)
        self.generated: Counter[str] = Counter()
        self.logprobs: dict[str, list[TokenLogprobs]] = defaultdict(list)
        self.finished: dict[str, Finished] = {}
        self.random = random.Random(0)
        self._added = 0

    def random_prompt(self, length: int) -> list[int]:
        return self.random.choices(range(self.core.info.vocab_size - 1), k=length)

    def add(self, prompt: list[int], sampling: SamplingParams, salt: bytes = b"", **more: Any) -> str:
        """Returns the request's id. `more` are fields of `Generate`."""
        self._added += 1
        self.core.add(Generate(str(self._added), prompt, sampling, salt, **more))
        return str(self._added)

    def step(self) -> None:
        for event in self.core.step():
            if isinstance(event, Delta):
                self.generated[event.request_id] += len(event.token_ids)
                self.logprobs[event.request_id] += event.logprobs
            elif isinstance(event, Finished):
                self.finished[event.request_id] = event
            elif isinstance(event, Failed):
                raise RuntimeError(event.message)

    def await_first_tokens(self, requests: list[str]) -> None:
        while not all(self.generated[one] for one in requests):
            self.step()

    def finish_all(self) -> None:
        while self.core.request_count:
            self.step()
