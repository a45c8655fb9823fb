"""How far a model, as it would be served, is from the same model in float32."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from saltgate.engine.config import EngineConfig
from saltgate.engine.devices.placement import Placement
from saltgate.engine.errors import ModelError
from saltgate.engine.fit.check import check_fit
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.models.families import locate_model, read_plan
from saltgate.engine.runtime.runner import ModelRunner
from saltgate.engine.text.tokenizer import Tokenizer

_ROWS_AT_ONCE = 128  # of logits, each as wide as the vocabulary
_CHARACTERS_A_TOKEN = 20  # more than any real text has


class Evaluation(Struct, frozen=True):
    """The result of `tokens` predictions. KL is in nats, of the served model from the full one."""

    served: str
    tokens: int
    mean_kl: float
    p99_kl: float
    top_1_agreement: float
    perplexity: float
    full_perplexity: float


def windows_of(config: EngineConfig, text: str, context: int, most_tokens: int) -> list[list[int]]:
    """The text's first tokens, in parts that are each read from an empty cache."""
    checkpoint = locate_model(config.model, weights=False)
    size = min(context, read_plan(checkpoint).positions)
    beginning = text[: most_tokens * _CHARACTERS_A_TOKEN]
    tokenizer = Tokenizer(checkpoint)
    opening = tokenizer.encode("", size)  # BOS, for a model that wants one
    tokens = tokenizer.encode(beginning, 4 * len(beginning) + size)[len(opening) :][:most_tokens]
    step = size - len(opening)
    windows = [opening + tokens[start : start + step] for start in range(0, len(tokens), step)]
    if not (windows := [window for window in windows if len(window) > 1]):
        raise ModelError("the text is too short: it leaves no token to predict")
    return windows


class ModelComparison:
    """Compares served models with the float32 one, of which it keeps only the head and hidden states."""

    @torch.inference_mode()
    def __init__(
        self,
        config: EngineConfig,
        windows: Sequence[list[int]],
        on_window: Callable[[], None],
        first_counted: int = 0,
    ) -> None:
        self._windows = windows
        self._on_window = on_window
        self._first_counted = first_counted
        exact_cache = {"kv_cache_dtype": "none", "key_cache_dtype": None, "value_cache_dtype": None}
        exact = replace(config, quantization="none", dtype="float32", **exact_cache)
        check_fit(self._for_windows(exact), advises=False)  # no setting changes what is compared with
        full, _ = self._load(exact)
        self._exact_states, self._exact_head = list(self._states(full)), full.model.head

    @torch.inference_mode()
    def with_served(self, config: EngineConfig) -> Evaluation:
        check_fit(self._for_windows(config))
        served, placement = self._load(config)
        columns = []
        for window, *both in zip(self._windows, self._exact_states, self._states(served), strict=True):
            following = torch.tensor(window[self._first_counted + 1 :], device=placement.device)
            runs = (torch.split(one, _ROWS_AT_ONCE) for one in (*both, following))
            for exact, states, tokens in zip(*runs, strict=True):
                columns.append(_compare(self._exact_head(exact), served.model.logits(states), tokens))
        kl, agreement, loss, full_loss = torch.cat(columns, dim=1).double()
        return Evaluation(
            served=placement.describe(),
            tokens=len(kl),
            mean_kl=kl.mean().item(),
            p99_kl=kl.quantile(0.99).item(),
            top_1_agreement=agreement.mean().item(),
            perplexity=math.exp(loss.mean()),
            full_perplexity=math.exp(full_loss.mean()),
        )

    def _for_windows(self, config: EngineConfig) -> EngineConfig:
        length = max(map(len, self._windows))
        return replace(config, max_model_len=length, kv_cache_tokens=length + config.block_size - 1)

    def _load(self, config: EngineConfig) -> tuple[ModelRunner, Placement]:
        source = ModelSource(self._for_windows(config))
        return source.runner_for(source.load(), sequences=1), source.placement

    def _states(self, runner: ModelRunner) -> Iterator[Tensor]:
        for window in self._windows:
            yield runner.read_alone(window[:-1])[self._first_counted :]
            self._on_window()


def _compare(exact_logits: Tensor, logits: Tensor, following: Tensor) -> Tensor:
    """Rows of KL, agreement, the served model's loss and the full one's, with a column for each token."""
    exact, served = exact_logits.log_softmax(-1), logits.log_softmax(-1)
    kl = (exact.exp() * (exact - served)).sum(-1).clamp_(min=0)
    losses = (-one.gather(1, following[:, None])[:, 0] for one in (served, exact))
    return torch.stack([kl, (exact.argmax(-1) == served.argmax(-1)).float(), *losses]).cpu()
