"""Our own engine as a backend: it renders prompts to tokens, and reads the tokens that come back."""

from msgspec.structs import replace

from saltgate.engine.core.preparation import Preparer
from saltgate.engine.sampling_params import SamplingParams
from saltgate.engine.text.pending import Pending, all_of
from saltgate.engine.text.segments import NO_MEMORY, Memory
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.capabilities import FEATURES, SAMPLING_FIELDS, Capabilities
from saltgate.gateway.backends.engine_base import EngineBase, EngineClient
from saltgate.gateway.backends.engine_job import EngineJob
from saltgate.gateway.backends.interface import (
    Emit,
    Job,
    Rendered,
)
from saltgate.gateway.backends.showing import text_of
from saltgate.gateway.backends.tokenizing import begin_rendering, count_tokens, tokenized
from saltgate.gateway.errors import invalid
from saltgate.gateway.prompts import Conversation, Prompt

MAX_ECHOED = 2**19
"""Tokens and alternatives in one request's echoes."""
MAX_ECHOED_WITH_CHOICES = 2**14
"""The same if `n` is over 1, since every choice has an echo and the prompt is billed once."""


class EngineBackend(EngineBase):
    encoder = None

    def __init__(self, engine: EngineClient, tokenizer: Tokenizer) -> None:
        super().__init__(engine)
        self.retention = engine
        self._tokenizer = tokenizer

    @property
    def capabilities(self) -> Capabilities:
        """Grammars give tools and JSON to any model that has a chat template."""
        lacks = set() if self._tokenizer.thinks else {"reasoning"}
        if not self._tokenizer.has_chat_template:
            lacks |= {"tools", "json_mode", "structured_outputs"}
        has = frozenset((*FEATURES, *SAMPLING_FIELDS)) - lacks
        return Capabilities(has, frozenset(lacks), self.precision, self._engine.info.takes_images)

    async def render(
        self, prompts: list[Prompt], sampling: SamplingParams, memory: Memory = NO_MEMORY
    ) -> list[Rendered]:
        def begin() -> Pending[list[Rendered]]:
            each = all_of([self._begin(prompt, sampling, memory) for prompt in prompts])
            return each.then(lambda rendered: self._prepared(prompts, rendered, sampling))

        reads_back = sampling.reasoning_budget is not None and not isinstance(prompts[0], Conversation)
        is_plain = not (sampling.echo or sampling.bad_words or sampling.constraint or reads_back)
        return await tokenized(prompts, self._tokenizer, begin, is_plain=is_plain)

    async def count_tokens(self, prompt: Conversation, memory: Memory) -> int:
        return await count_tokens(prompt, self._tokenizer, self.max_model_len, memory)

    async def cached_tokens(self, rendered: Rendered, salt: bytes) -> int:
        if rendered.preparation.is_scored:
            return 0
        return await self._engine.cached_tokens(rendered.token_ids, salt, rendered.images.tiles)

    async def execute(self, job: Job, emit: Emit) -> None:
        await EngineJob(job, emit).run_on(self._engine)

    def _begin(self, prompt: Prompt, sampling: SamplingParams, memory: Memory) -> Pending[Rendered]:
        if isinstance(prompt, Conversation) and not self._engine.info.takes_images:
            prompt = text_of(prompt)  # an upstream of its pool is shown the images, and leases know the text
        rendering = begin_rendering(prompt, self._tokenizer, self.max_model_len, memory, sampling.constraint)
        return rendering.then(lambda rendered: self._checked(rendered, sampling))

    def _checked(self, rendered: Rendered, sampling: SamplingParams) -> Rendered:
        self._engine.info.check(rendered.token_ids, sampling)
        if rendered.grammars:
            sampling.check_for_grammar()
        return rendered

    def _prepared(
        self, prompts: list[Prompt], rendered: list[Rendered], sampling: SamplingParams
    ) -> list[Rendered]:
        if sampling.echo:
            _check_size_of_echo(sum(one.tokens for one in rendered), sampling)
        preparer, prepared = Preparer(sampling, self._tokenizer), list[Rendered]()
        for prompt, one in zip(prompts, rendered, strict=True):
            layout = one.new_reader().layout if one.new_reader else None
            preparation = preparer.prepare(one.token_ids, prompt if isinstance(prompt, str) else None, layout)
            prepared.append(replace(one, preparation=preparation))
        return prepared


def _check_size_of_echo(prompt_tokens: int, sampling: SamplingParams) -> None:
    most = MAX_ECHOED if sampling.n == 1 else MAX_ECHOED_WITH_CHOICES
    if (size := prompt_tokens * sampling.n * (1 + (sampling.logprobs or 0))) > most:
        message = (
            f"With 'echo', the prompts' tokens times 'n' times one more than 'logprobs' may be at most "
            f"{MAX_ECHOED}, or {MAX_ECHOED_WITH_CHOICES} if 'n' is over 1. This request has {size}."
        )
        raise invalid("echo", message)
