"""Opens a request's choices, each as a sequence with its own hashes, grammar, images and budget."""

from collections.abc import Iterable
from functools import cached_property

from saltgate.engine.cache.hashing import HashChain
from saltgate.engine.core.choice import ChoiceWriter
from saltgate.engine.core.generation import Generation
from saltgate.engine.messages import Generate, ModelInfo
from saltgate.engine.scheduler.images import ImageResources, SequenceImages
from saltgate.engine.scheduler.sequence import Sequence
from saltgate.engine.text.reasoning import ReasoningBudget
from saltgate.engine.text.spelling import tokens_within_reply
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.engine.vision.tiles import PromptTile


class ChoiceOpener:
    def __init__(
        self, info: ModelInfo, identity: bytes, tokenizer: Tokenizer, images: ImageResources | None
    ) -> None:
        self._info = info
        self._identity = identity
        self._tokenizer = tokenizer
        self._images = images

    def chain(self, salt: bytes, tiles: Iterable[PromptTile]) -> HashChain:
        return HashChain(salt, self._identity, self._info.block_size, tiles)

    def open(self, generation: Generation, index: int) -> Sequence:
        request, max_tokens = generation.request, generation.plan.params.max_tokens
        sequence = Sequence(
            request_id=request.request_id,
            choice=index,
            tokens=list(request.prompt),
            prompt_length=len(request.prompt),
            plan=generation.plan,
            salt=request.salt,
            hashes=self.chain(request.salt, request.tiles),
            images=self._images_of(request, index),
            scheduling=request.scheduling,
            max_length=self._info.max_model_len if max_tokens is None else len(request.prompt) + max_tokens,
            matcher=generation.new_matcher() if generation.new_matcher else None,
            bad_words=generation.bad_words,
            reasoning=self._reasoning_budget_of(request),
            may_recompute=generation.new_matcher is not None,
        )
        begins_text = request.opens_turn or self._tokenizer.silent_token_ids.issuperset(request.prompt)
        generation.choices[index] = ChoiceWriter(sequence, self._tokenizer, begins_text=begins_text)
        generation.choices[index].end_at(generation.allowance)
        return sequence

    def _images_of(self, request: Generate, choice: int) -> SequenceImages | None:
        if not (self._images and request.tiles):
            return None
        return SequenceImages(
            request.tiles,
            self._images,
            request_id=request.request_id,
            choice=choice,
            owner=request.scheduling.owner,
            salt=request.salt,
        )

    def _reasoning_budget_of(self, request: Generate) -> ReasoningBudget | None:
        if (tokens := request.sampling.reasoning_budget) is None or request.reasoning == "over":
            return None
        return ReasoningBudget(
            tokens,
            request.reasoning,
            self._tokenizer.reasoning,
            self._end_of_reasoning,
            self._tokenizer.visible_bytes,
            self._tokenizer.calls.triggers_in_reasoning,
        )

    @cached_property
    def _end_of_reasoning(self) -> list[int]:
        return tokens_within_reply(self._tokenizer.reasoning.closing, self._tokenizer)
