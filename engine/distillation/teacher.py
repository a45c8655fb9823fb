"""The model that is distilled. It writes replies in large batches, and keeps its hidden states as it goes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from saltgate.engine.devices.copies import upload
from saltgate.engine.distillation.replies import Reply
from saltgate.engine.kernels.layout import DrawParams
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.runtime.spans import TokenSpan
from saltgate.engine.scheduler.sampling_plan import GenerationDefaults

_PROMPT_ROWS = 48  # the most that are kept of a prompt's states
_PROMPT_TOKENS_A_STEP = 512
_MIN_P = 0.02
_BEFORE_A_LONE_TOKEN = (
    "What follows is an excerpt from a longer text. It begins in the middle of a sentence: ..."
)


class Request(NamedTuple):
    prompt: list[int]
    temperature: float
    max_tokens: int


class _Prefix(NamedTuple):
    """Whole blocks of tokens that were computed once, for all sequences that begin with them."""

    tokens: list[int]
    blocks: list[int]
    rows: list[Tensor]


@dataclass
class _Sequence:
    request: Request
    slot: int
    span: TokenSpan  # to compute next
    rows: list[Tensor] = field(default_factory=list)


class Teacher:
    """Runs `slots` sequences of up to `context` tokens at once, without a scheduler."""

    def __init__(
        self, source: ModelSource, feature_layers: tuple[int, ...], slots: int, context: int
    ) -> None:
        self._model = source.load(context)
        self._model.feature_layers = feature_layers
        self._runner = source.runner_for(self._model, slots + 1)  # the last slot holds the prefix
        self._slots = slots
        self._context = context
        self._tokenizer = source.tokenizer
        self._device = source.placement.device
        self._hidden_size = source.plan.hidden_size
        self._end_tokens = GenerationDefaults.load(
            source.checkpoint, source.tokenizer.eos_token_id
        ).eos_token_ids
        self._random = Random()

    def replies(
        self, requests: Iterable[Request], shared: list[int], goes_on: Callable[[int], bool]
    ) -> Iterator[Reply]:
        """Yields replies as they end. All prompts begin with the `shared` tokens, and go on beyond them.

        `goes_on` is told how many tokens each step wrote. Once it says no, replies end where they are.
        """
        prefix, waiting = self._prefix(shared), iter(requests)
        running: list[_Sequence] = []
        while running := running + self._admit(waiting, running, prefix):
            tokens = self._step(running)
            is_stopped = not goes_on(len(running))
            stepped, running = running, []
            for sequence, token in zip(stepped, tokens, strict=True):
                span, request = sequence.span, sequence.request
                span.tokens.append(token)
                is_full = len(span.tokens) >= len(request.prompt) + request.max_tokens
                if is_stopped or is_full or token in self._end_tokens:
                    yield self._reply(sequence)
                else:
                    states = dict.fromkeys((span.stop, span.stop + 1), sequence.slot)
                    sequence.span = span._replace(start=span.stop, stop=span.stop + 1, states=states)
                    running.append(sequence)
            if is_stopped:
                return

    def lone_states(self, tokens: list[int]) -> Iterator[Tensor]:
        """Yields batches of each token's final state and features after a text that says nothing."""
        size = self._runner.block_size
        text = self._tokenizer.encode(_BEFORE_A_LONE_TOKEN * size, 10**6)
        prefix = self._prefix([text[0], *text[len(text) - size + 1 :]])
        for start in range(0, len(tokens), self._slots):
            batch = enumerate(tokens[start : start + self._slots])
            yield self._rows([self._span(slot, [*prefix.tokens, token], prefix) for slot, token in batch])[0]

    def embeddings(self) -> Tensor:
        return self._model.embedding.cpu()

    @torch.inference_mode()
    def output_rows(self, tokens: Tensor) -> Tensor:
        """These tokens' rows of the matrix that gives the logits, whatever format it is held in."""
        like = self._model.embed(upload([0], torch.int32, self._device))
        units = torch.eye(self._hidden_size).to(like)
        return torch.cat([self._model.logits(one).cpu()[:, tokens] for one in torch.split(units, 64)]).T

    def _prefix(self, tokens: list[int]) -> _Prefix:
        size = self._runner.block_size
        if not (tokens := tokens[: len(tokens) // size * size]):
            return _Prefix([], [], [])
        span = self._runner.span_at(self._slots, tokens, 0, len(tokens))
        return _Prefix(tokens, span.blocks, [self._rows([span])[0][-_PROMPT_ROWS:]])

    def _span(self, slot: int, tokens: list[int], prefix: _Prefix) -> TokenSpan:
        """The tokens after the prefix, with blocks for as many more as the context holds."""
        own = self._runner.span_at(slot, tokens, 0, self._context).blocks[len(prefix.blocks) :]
        start, stop = len(prefix.tokens), len(tokens)
        return TokenSpan(tokens, prefix.blocks + own, start, stop, states={start: self._slots, stop: slot})

    def _admit(
        self, waiting: Iterator[Request], running: list[_Sequence], prefix: _Prefix
    ) -> list[_Sequence]:
        admitted, room = [], _PROMPT_TOKENS_A_STEP
        for slot in set(range(self._slots)) - {one.slot for one in running}:
            if room <= 0 or not (request := next(waiting, None)):
                break
            span = self._span(slot, list(request.prompt), prefix)
            admitted.append(_Sequence(request, slot, span, list(prefix.rows)))
            room -= span.stop - span.start
        return admitted

    @torch.inference_mode()
    def _step(self, running: list[_Sequence]) -> list[int]:
        counts = [one.span.stop - one.span.start for one in running]
        rows, states = self._rows([one.span for one in running])
        for sequence, own in zip(running, torch.split(rows, counts), strict=True):
            sequence.rows.append(own[-_PROMPT_ROWS - 1 :].clone())
        last = torch.tensor(counts).cumsum(0).to(self._device) - 1
        logits = self._model.logits(states[last])[:, : self._runner.vocab_size]
        draws = [DrawParams(one.request.temperature, 0, 1, _MIN_P, self._random.random()) for one in running]
        return self._runner.kernels.draw(logits, upload(draws, torch.float64, self._device)).tolist()

    @torch.inference_mode()
    def _rows(self, spans: list[TokenSpan]) -> tuple[Tensor, Tensor]:
        """Each token's final state and features to keep, and its final state on the device."""
        rows = self._runner.states(spans)
        return rows.to("cpu", torch.bfloat16, copy=True), rows[:, : self._hidden_size]

    def _reply(self, sequence: _Sequence) -> Reply:
        tokens = sequence.span.tokens
        written = len(tokens) - len(sequence.request.prompt)
        rows = torch.cat(sequence.rows)[-written - _PROMPT_ROWS :]
        states, features = rows[:, : self._hidden_size], rows[:, self._hidden_size :]
        return Reply(features, states, torch.tensor(tokens[-len(rows) :]), len(rows) - written)


def shared_beginning(prompts: Sequence[list[int]]) -> list[int]:
    """The tokens that all prompts begin with, such as a system message. Each has at least one more."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))
    return [column[0] for column in columns][: min(map(len, prompts)) - 1]
