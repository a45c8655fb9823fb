"""The engine's loop, free of torch: schedule, run the model, turn its samples into events."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

import structlog

from saltgate.engine.cache.hashing import HashChain
from saltgate.engine.cache.retention import RetentionTracker
from saltgate.engine.cache.transfers import FetchRemote, PeerPages
from saltgate.engine.core.choice import ChoiceWriter
from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.grammar.matcher import GrammarCompiler, GrammarMatcher
from saltgate.engine.messages import (
    Allowance,
    Event,
    Failed,
    Finished,
    Generate,
    ModelInfo,
    Pixels,
    PromptLogprobs,
    Sample,
    Started,
    TierTokens,
)
from saltgate.engine.scheduler.images import ImageResources, SequenceImages, TileWork
from saltgate.engine.scheduler.sampling_plan import GenerationDefaults, SamplingPlan
from saltgate.engine.scheduler.scheduler import Scheduler
from saltgate.engine.scheduler.sequence import BROKEN, Sequence, TokenChunk
from saltgate.engine.scheduler.step_times import StepSize
from saltgate.engine.speculation.speculator import Speculator
from saltgate.engine.text.bad_words import BadWords
from saltgate.engine.text.layout import END_THINK
from saltgate.engine.text.reasoning import ReasoningBudget
from saltgate.engine.text.spelling import tokens_within_reply
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.engine.vision.tiles import PromptTile

if TYPE_CHECKING:
    from torch import Tensor

_log = structlog.get_logger()


class StepResult(Protocol):
    def samples(self) -> list[Sample]:
        """Waits for the step, and returns a sample for each of its chunks that yields a token, in order."""

    def prompt_samples(self) -> dict[Sequence, list[Sample]]:
        """The prompt's token after each of the chunks' `scored` positions, with its logprobs."""

    def samples_after(self, accepted: list[TokenChunk]) -> list[Sample]:
        """The sample after each accepted draft, which grammars and penalties have seen by now."""

    def state(self, chunk: TokenChunk) -> "Tensor":
        """The final hidden state of a chunk's last token."""


class Runner(Protocol):
    works_ahead: bool  # `start` returns at once, so the next step can be started while this one runs

    def start(self, chunks: list[TokenChunk]) -> StepResult:
        """Compute the KV of the chunks, and of their sequences' drafts."""


class Vision(NamedTuple):
    """The engine's means for images. `encode` does a step's work on tiles."""

    resources: ImageResources
    encode: Callable[[list[TileWork]], None]


class _RunningStep(NamedTuple):
    chunks: list[TokenChunk]
    yields_token: list[bool]
    outcome: StepResult
    size: StepSize
    at: float


@dataclass(slots=True)
class _RequestState:
    """One request in flight. Of the choices that have not ended, the scheduler has all but the `paused`."""

    request: Generate
    plan: SamplingPlan
    allowance: Allowance | None
    new_matcher: Callable[[], GrammarMatcher] | None
    bad_words: BadWords | None
    epoch: int  # its owner's, when it came
    choices: dict[int, ChoiceWriter] = field(default_factory=dict)
    paused: set[int] = field(default_factory=set)
    retention: RetentionTracker | None = None
    started: bool = False
    is_prefilled: bool = False
    reused_tokens: int = 0
    prefilled_tokens: int = 0  # the most that ever had KV, so that preemption does not count twice
    output_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class EngineCore:
    """Holds the requests in flight. Each `step` advances them and returns their events."""

    def __init__(
        self,
        *,
        info: ModelInfo,
        identity: bytes,
        tokenizer: Tokenizer,
        defaults: GenerationDefaults,
        scheduler: Scheduler,
        runner: Runner,
        speculator: Speculator | None = None,
        vision: Vision | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.scheduler = scheduler
        self.tiers = scheduler.caches.tiers
        self.grammars = GrammarCompiler(tokenizer, info.vocab_size, defaults.eos_token_ids)
        self.is_computing = False  # the last step ran the model
        self._identity = identity
        self._defaults = defaults
        self._runner = runner
        self._vision = vision
        self._generations: dict[str, _RequestState] = {}
        self._steps: deque[_RunningStep] = deque()  # on the device
        self._speculator = speculator
        self._works_ahead = runner.works_ahead and not speculator  # a draft needs the token before it
        self._clock = clock
        self._last_step_end = 0.0
        self._epochs: dict[str, int] = {}

    @property
    def request_count(self) -> int:
        return len(self._generations)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.shares.queues)

    def cached_tokens(self, prompt: list[int], salt: bytes, tiles: Iterable[PromptTile] = ()) -> int:
        return self.scheduler.caches.find(prompt, self._chain(salt, tiles), len(prompt) - 1).offset

    def used_tokens(self) -> TierTokens:
        pool, tiers = self.scheduler.caches.pools[0], self.tiers
        blocks = pool.filled_blocks, tiers.blocks_in_ram, tiers.blocks_on_disk
        return TierTokens(*(count * pool.block_size for count in blocks))

    def add(self, request: Generate, fetch_remote: FetchRemote | None = None) -> None:
        """Queues a request under a new id. Raises `InvalidRequestError` or `TooLateError` to refuse it.

        `fetch_remote` gets pages from the request's peer.
        """
        self.info.check(request.prompt, request.sampling)
        if request.tiles and not self._vision:
            raise InvalidRequestError("This model takes no images.", param="messages")
        owner = request.scheduling.owner
        new_matcher = self.grammars.for_grammar(request.grammar, owner) if request.grammar else None
        plan = self._defaults.plan(request.sampling)
        bad_words, epoch = BadWords(request.bad_words) if request.bad_words else None, self._epoch_of(request)
        generation = _RequestState(request, plan, request.allowance, new_matcher, bad_words, epoch)
        first = self._open_choice(generation, 0)
        if request.is_to_be_scored:
            first.unscored = range(len(request.prompt) - 1)
        if request.retention:
            generation.retention = RetentionTracker(request.retention, first, self.scheduler.caches)
        if request.peer and fetch_remote:
            offset = min(request.peer.tokens, len(request.prompt))
            first.peer_pages = PeerPages(self.scheduler.caches.tail_names(first, offset), fetch_remote)
        if request.is_under_way:
            self.scheduler.add_first([first])
        else:
            self.scheduler.add(first)
        self._generations[request.request_id] = generation

    def receive(self, pixels: Pixels) -> None:
        """Takes a tile that was wanted. Its request or its choice may have ended already."""
        generation = self._generations.get(pixels.request_id)
        choice = generation.choices.get(pixels.choice) if generation else None
        if choice and choice.sequence.images:
            choice.sequence.images.receive(pixels.tile, pixels.data)

    def allow(self, request_id: str, allowance: Allowance) -> None:
        """Replaces a request's allowance, and resumes its paused choices. It may have ended already."""
        if generation := self._generations.get(request_id):
            generation.allowance = allowance
            for choice in generation.choices.values():
                choice.end_at(allowance)
            paused = sorted(generation.paused)
            resumed = [index for index in paused if not generation.choices[index].must_wait(allowance)]
            generation.paused.difference_update(resumed)
            self.scheduler.add_first([generation.choices[index].sequence for index in resumed])

    def abort(self, request_id: str) -> list[Event]:
        """End a request now. It is no error if it has ended already."""
        if request_id not in self._generations:
            return []
        generation = self._generations[request_id]
        self._drop_choices(generation)
        return [self._finish(generation, aborted=True)]

    def purge(self, epochs: dict[str, int]) -> None:
        self.tiers.purge(epochs)
        for owner, epoch in epochs.items():
            if epoch > self._epochs.get(owner, 0):
                self._epochs[owner] = epoch
                if self._speculator:
                    self._speculator.drafter.forget(owner)
                if self._vision:
                    self._vision.resources.tails.forget(owner)

    def step(self) -> list[Event]:
        self.tiers.poll(self._awaited_blocks)
        self.is_computing = False
        if not self._steps:
            self._start_step()
        if self._steps and self._works_ahead and self.scheduler.can_work_ahead:
            self._start_step()
        self.is_computing |= bool(self._steps)
        events: list[Event] = []
        if self._vision and (wanted := self._vision.resources.wanted):
            events += wanted
            wanted.clear()
        return events + self._end_step(self._steps.popleft()) if self._steps else events

    def _start_step(self) -> None:
        step = self.scheduler.schedule()
        self.is_computing |= bool(step.size.tokens)
        if (chunks := step.chunks) and self._speculator:
            self._speculator.draft(step, self.scheduler.make_room_for_draft)
            for chunk in chunks:
                self._generations[chunk.sequence.request_id].drafted_tokens += len(chunk.sequence.drafts)
        yields_token, size, now = [one.yields_token for one in chunks], step.size_with_drafts(), self._clock()
        if self._vision and step.tile_work:
            self._vision.encode(step.tile_work)
        if chunks:
            self._steps.append(_RunningStep(chunks, yields_token, self._runner.start(chunks), size, now))
        elif step.tile_work:
            self.scheduler.limits.note_step(size, self._clock() - now)

    def _end_step(self, step: _RunningStep) -> list[Event]:
        samples = iter(step.outcome.samples())
        drawn = [next(samples) if yields_token else None for yields_token in step.yields_token]
        taken = [pair for pair in zip(step.chunks, drawn, strict=True) if self.scheduler.collect(pair[0])]
        events: list[Event] = []
        if any(chunk.scored for chunk, _ in taken):
            scores = step.outcome.prompt_samples()
            taken = [(chunk, _score(chunk, sample, scores, events)) for chunk, sample in taken]
        while accepted := self._take_all(taken, step.outcome, events):
            taken = list(zip(accepted, step.outcome.samples_after(accepted), strict=True))
        began, self._last_step_end = max(step.at, self._last_step_end), self._clock()
        self.scheduler.limits.note_step(step.size, self._last_step_end - began)
        return events

    def _take_all(
        self, drawn: list[tuple[TokenChunk, Sample | None]], outcome: StepResult, events: list[Event]
    ) -> list[TokenChunk]:
        """Applies samples, and returns the chunks of accepted drafts. A broken sample fails its request."""
        broken = {chunk.sequence.request_id for chunk, sample in drawn if sample is BROKEN}
        events += map(self._fail, broken)
        sound = (pair for pair in drawn if pair[0].sequence.request_id not in broken)
        return [one for pair in sound if (one := self._take(*pair, outcome, events))]

    def _take(
        self, chunk: TokenChunk, sample: Sample | None, outcome: StepResult, events: list[Event]
    ) -> TokenChunk | None:
        """Commits a chunk and appends its sample. If that was the draft, returns the draft's chunk."""
        sequence = chunk.sequence
        generation = self._generations[sequence.request_id]
        if not generation.started:
            generation.started = True
            generation.reused_tokens = chunk.start
            events.append(Started(sequence.request_id, chunk.start, sequence.transfer))
            if generation.retention:
                generation.retention.started()
        if sample and sequence.matcher and sequence.matcher.missed:
            sample, chunk = None, chunk._replace(stop=chunk.stop - 1)  # for its logits, once more
        prefilled = min(chunk.stop, sequence.prompt_length)
        generation.prefilled_tokens = max(generation.prefilled_tokens, prefilled)
        if (passed := self.scheduler.commit(chunk)) and generation.retention:
            generation.retention.passed(passed)
        drafts, sequence.drafts = sequence.drafts, []
        if sample:
            events += self._extend(generation, sequence, sample)
        if not (self._speculator and sequence.blocks):  # or it has ended, or waits for its allowance
            return None
        if sample:
            self._speculator.drafter.advanced(sequence, partial(outcome.state, chunk))
        if not drafts:
            return None
        if not (sample and self._speculator.check(sequence, drafts[0], sample.token_id)):
            self.scheduler.caches.roll_back(sequence)
            return None
        generation.accepted_tokens += 1
        sequence.drafts = drafts[1:]
        return self.scheduler.accept_draft(chunk)

    def _drop_choices(self, generation: _RequestState) -> None:
        for index, choice in generation.choices.items():
            if index not in generation.paused:
                self.scheduler.remove(choice.sequence)
            if choice.sequence.matcher:
                choice.sequence.matcher.cancel()

    def _fail(self, request_id: str) -> Failed:
        _log.error("the model's logits are NaN or infinite; try another --dtype", request_id=request_id)
        self._drop_choices(self._generations.pop(request_id))
        return Failed(request_id, "The model's output was not a number.")

    def _awaited_blocks(self) -> set[bytes]:
        trackers = (one.retention for one in self._generations.values())
        return {block for retention in trackers if retention for block in retention.wanted}

    def _extend(self, generation: _RequestState, sequence: Sequence, sample: Sample) -> list[Event]:
        if not generation.is_prefilled:
            generation.is_prefilled = True
            if generation.retention:
                generation.retention.prefilled()
                generation.retention = None
            # The other choices start only now, so that they find the prompt's blocks in the cache.
            others = range(1, generation.plan.params.n)
            self.scheduler.add_first([self._open_choice(generation, index) for index in others])
        choice = generation.choices[sequence.choice]
        delta = choice.append(sample)
        generation.output_tokens += len(delta.token_ids)
        if delta.finish_reason:
            self.scheduler.remove(sequence)
            del generation.choices[sequence.choice]
            self.scheduler.limits.note_reply(sequence.output_length)
            if self._speculator and generation.epoch == self._epoch_of(generation.request):
                self._speculator.drafter.finished(sequence)
        elif choice.must_wait(generation.allowance):
            self.scheduler.remove(sequence)
            generation.paused.add(sequence.choice)
        return [delta] if generation.choices else [delta, self._finish(generation, aborted=False)]

    def _open_choice(self, generation: _RequestState, index: int) -> Sequence:
        request, max_tokens = generation.request, generation.plan.params.max_tokens
        sequence = Sequence(
            request_id=request.request_id,
            choice=index,
            tokens=list(request.prompt),
            prompt_length=len(request.prompt),
            plan=generation.plan,
            salt=request.salt,
            hashes=self._chain(request.salt, request.tiles),
            images=self._images_of(request, index),
            scheduling=request.scheduling,
            max_length=self.info.max_model_len if max_tokens is None else len(request.prompt) + max_tokens,
            matcher=generation.new_matcher() if generation.new_matcher else None,
            bad_words=generation.bad_words,
            reasoning=self._reasoning_budget_of(request),
            may_recompute=generation.new_matcher is not None,
        )
        begins_text = request.opens_turn or self.tokenizer.silent_token_ids.issuperset(request.prompt)
        generation.choices[index] = ChoiceWriter(sequence, self.tokenizer, begins_text=begins_text)
        generation.choices[index].end_at(generation.allowance)
        return sequence

    def _images_of(self, request: Generate, choice: int) -> SequenceImages | None:
        if not (self._vision and request.tiles):
            return None
        return SequenceImages(
            request.tiles,
            self._vision.resources,
            request_id=request.request_id,
            choice=choice,
            owner=request.scheduling.owner,
            salt=request.salt,
        )

    def _reasoning_budget_of(self, request: Generate) -> ReasoningBudget | None:
        if (tokens := request.sampling.reasoning_budget) is None or request.reasoning == "over":
            return None
        return ReasoningBudget(tokens, request.reasoning, self._end_of_reasoning)

    @cached_property
    def _end_of_reasoning(self) -> list[int]:
        return tokens_within_reply(END_THINK, self.tokenizer)

    def _epoch_of(self, request: Generate) -> int:
        return self._epochs.get(request.scheduling.owner, 0)

    def _chain(self, salt: bytes, tiles: Iterable[PromptTile]) -> HashChain:
        return HashChain(salt, self._identity, self.info.block_size, tiles)

    def _finish(self, generation: _RequestState, *, aborted: bool) -> Finished:
        del self._generations[generation.request.request_id]
        return Finished(
            request_id=generation.request.request_id,
            reused_tokens=generation.reused_tokens,
            computed_prompt_tokens=generation.prefilled_tokens - generation.reused_tokens,
            output_tokens=generation.output_tokens,
            aborted=aborted,
            drafted_tokens=generation.drafted_tokens,
            accepted_tokens=generation.accepted_tokens,
        )


def _score(
    chunk: TokenChunk, sample: Sample | None, scores: dict[Sequence, list[Sample]], events: list[Event]
) -> Sample | None:
    """Reports the logprobs of a chunk of a prompt. Returns its `sample`, or `BROKEN` if they are NaN."""
    sequence, scored = chunk.sequence, chunk.scored
    if not scored:
        return sample
    if BROKEN in scores[sequence]:
        return BROKEN
    sequence.unscored = range(scored.stop, sequence.unscored.stop)
    events.append(PromptLogprobs(sequence.request_id, scored.start + 1, scores[sequence]))
    return sample
