"""The engine as a library, in the caller's process."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher
from msgspec.structs import replace

from saltgate.engine.config import EngineConfig
from saltgate.engine.core.echo import Echo
from saltgate.engine.core.loop import EngineCore
from saltgate.engine.core.preparation import Preparation, Preparer
from saltgate.engine.distributed.lifetime import OnLoss
from saltgate.engine.distributed.pipeline.stages import RemoteStages
from saltgate.engine.distributed.sources import open_engine
from saltgate.engine.errors import InvalidRequestError, ModelError
from saltgate.engine.fit.check import check_fit
from saltgate.engine.grammar.source import Grammar, explained, grammar_for_constraint, grammars_for
from saltgate.engine.loading.loader import assemble
from saltgate.engine.messages import (
    Delta,
    Event,
    Failed,
    Finished,
    Generate,
    Pixels,
    PixelsWanted,
    PromptLogprobs,
    SchedulingParams,
)
from saltgate.engine.models.families import locate_model
from saltgate.engine.sampling_params import SamplingParams
from saltgate.engine.text.chat import Message
from saltgate.engine.text.chat_images import NO_IMAGES, PromptImages
from saltgate.engine.text.image_files import chat_of

TextOrTokens = str | list[int]

_DEFAULT_SAMPLING = SamplingParams()
_NEVER_REFUSED = SchedulingParams(may_wait=True)


def load_engine(
    config: EngineConfig, on_loss: OnLoss = None, remote: RemoteStages | None = None
) -> EngineCore:
    """Put an engine together, or raise `ModelError`."""
    locate_model(config.model, weights=False)  # which refuses one that does not generate
    check_fit(config, config.pipeline_parallel_size - 1 if remote else None)
    with open_engine(config, on_loss, remote) as source:
        return assemble(config, source)


@dataclass(frozen=True)
class Completion:
    """The result for one prompt. Each of `choices` has `text`, `token_ids`, `logprobs`, `finish_reason`."""

    prompt_token_ids: list[int]
    choices: list[Delta]
    reused_tokens: int
    drafted_tokens: int
    accepted_tokens: int

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


class LLM:
    """A loaded model, for one thread at a time.

    `model` is a hub id or a folder. `settings` are the engine's settings as `saltgate serve` has them,
    with underscores: `LLM(model, dtype="float32", max_num_seqs=8)`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._core = load_engine(EngineConfig(model=os.fspath(model), **settings))

    @property
    def description(self) -> str:
        """The device, weight format, kernels and sizes that were chosen."""
        return self._core.info.description

    def generate(
        self, prompts: Sequence[TextOrTokens], sampling: SamplingParams = _DEFAULT_SAMPLING, *, salt: str = ""
    ) -> list[Completion]:
        """Continue each prompt, all in one batch. Calls share cached prefixes if they share a `salt`."""
        if isinstance(prompts, str) or not all(isinstance(prompt, str | list) for prompt in prompts):
            raise TypeError("generate() takes a list of prompts; put the prompt in a list")
        tokenizer, limit = self._core.tokenizer, self._core.info.max_model_len
        preparer = Preparer(sampling, tokenizer)
        grammar = _compiling(grammar_for_constraint(sampling.constraint)) if sampling.constraint else None
        prepared = []
        for prompt in prompts:
            text = prompt if isinstance(prompt, str) else None
            token_ids = tokenizer.encode(prompt, limit) if isinstance(prompt, str) else prompt
            self._core.info.check(token_ids, sampling)
            prepared.append((token_ids, preparer.prepare(token_ids, text, None)))
        return self._run(prepared, sampling, salt, grammar, opens_turn=False)

    def chat(
        self, messages: Sequence[Message], sampling: SamplingParams = _DEFAULT_SAMPLING, *, salt: str = ""
    ) -> Completion:
        """The assistant's next turn, after messages of the form `{"role": ..., "content": ...}`.

        Content is text, or a list of `{"type": "text", "text": ...}` and `{"type": "image", "image": ...}`.
        An image is a file's bytes, a `Path` or an image of Pillow's.
        """
        chat, tokenizer = chat_of(messages), self._core.tokenizer
        encoded = tokenizer.encode_chat_at(chat, [], self._core.info.max_model_len)
        token_ids = encoded.token_ids.tolist()
        self._core.info.check(token_ids, sampling)
        grammars = grammars_for(chat, encoded.layout, sampling.constraint)
        grammar = _compiling(grammars[0]) if grammars else None
        preparation = Preparer(sampling, tokenizer).prepare(token_ids, None, encoded.layout)
        prompts = [(token_ids, preparation)]
        return self._run(prompts, sampling, salt, grammar, opens_turn=True, images=encoded.images)[0]

    def _run(
        self,
        prompts: list[tuple[list[int], Preparation]],
        sampling: SamplingParams,
        salt: str,
        grammar: str | None,
        *,
        opens_turn: bool,
        images: PromptImages = NO_IMAGES,
    ) -> list[Completion]:
        if grammar:
            sampling.check_for_grammar()
        shared = Generate(
            "",
            [],
            sampling,
            salt.encode(),
            grammar=grammar,
            scheduling=_NEVER_REFUSED,
            opens_turn=opens_turn,
            tiles=images.tiles,
        )
        requests = [
            preparation.applied_to(replace(shared, request_id=str(index), prompt=token_ids))
            for index, (token_ids, preparation) in enumerate(prompts)
        ]
        events: dict[str, list[Event]] = defaultdict(list)
        try:
            for request in requests:
                self._core.add(request)
            while self._core.request_count:
                for event in self._core.step():
                    events[event.request_id].append(event)
                    if isinstance(event, PixelsWanted):
                        self._send_pixels(event, images)
        finally:
            for request in requests:
                self._core.abort(request.request_id)
        return [
            _completion(request, events[request.request_id], preparation.echo)
            for request, (_, preparation) in zip(requests, prompts, strict=True)
        ]

    def _send_pixels(self, wanted: PixelsWanted, images: PromptImages) -> None:
        for indexes in images.by_image(wanted.tiles):
            for index, data in zip(indexes, images.pixels(indexes), strict=True):
                self._core.receive(Pixels(wanted.request_id, wanted.choice, index, data))


def _compiling(grammar: Grammar) -> str:
    """The grammar's source, or `InvalidRequestError` if it does not compile."""
    if error := grammar.flaw or LLMatcher.validate_grammar(grammar.source):
        param, cause = explained(grammar, error)
        raise InvalidRequestError(f"'{param}' cannot be enforced: {cause}.", param=param)
    return grammar.source


def _completion(request: Generate, events: list[Event], echo: Echo | None) -> Completion:
    end = events[-1]
    if isinstance(end, Failed):
        raise ModelError(end.message)
    assert isinstance(end, Finished)
    choices = [
        Delta.joined([event for event in events if isinstance(event, Delta) and event.choice == index])
        for index in range(request.sampling.n)
    ]
    if echo:
        for event in events:
            if isinstance(event, PromptLogprobs):
                echo.note(event)
        choices = list(map(echo.added_to, choices))
    return Completion(
        list(request.prompt), choices, end.reused_tokens, end.drafted_tokens, end.accepted_tokens
    )
