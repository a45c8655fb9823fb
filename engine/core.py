"""The engine's loop, free of torch: schedule, run the model, turn its samples into events."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

from engine.cache.hashing import HashChain
from engine.cache.transfers import Borrow, Offer
from engine.choice import Choice
from engine.grammar.guide import Guide, Guides
from engine.messages import Allowance, Event, Finished, Generate, ModelInfo, Started, TierTokens
from engine.retention import Retainer
from engine.sampling.plan import GenerationDefaults, SamplingPlan
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Chunk, Sample, Sequence
from engine.scheduler.step_times import StepSize
from engine.speculation.speculator import Speculator
from engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor


class Outcome(Protocol):
    def samples(self) -> list[Sample]:
        """Waits for one for each of the step's chunks that yields a token, in order."""

    def samples_after(self, accepted: list[Chunk]) -> list[Sample]:
        """For drafts that were right. They are among the tokens now, so grammars and penalties know."""

    def state(self, chunk: Chunk) -> "Tensor":
        """The final hidden state of its last token."""


class Runner(Protocol):
    works_ahead: bool  # `start` returns at once, so the next step can be started while this one runs

    def start(self, chunks: list[Chunk]) -> Outcome:
        """Compute the KV of the chunks, and of their sequences' drafts."""


class _Started(NamedTuple):
    chunks: list[Chunk]
    yields_token: list[bool]
    outcome: Outcome
    size: StepSize
    at: float


@dataclass(slots=True)
class _Generation:
    """One request in flight. Of the choices that have not ended, the scheduler has all but the `paused`."""

    request: Generate
    plan: SamplingPlan
    allowance: Allowance | None
    new_guide: Callable[[], Guide] | None
    epoch: int  # its owner's, when it came
    choices: dict[int, Choice] = field(default_factory=dict)
    paused: set[int] = field(default_factory=set)
    retainer: Retainer | None = None
    started: bool = False
    is_prefilled: bool = False
    reused_tokens: int = 0
    prefilled_tokens: int = 0  # the most that ever had KV, so that preemption does not count twice
    output_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class EngineCore:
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
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.scheduler = scheduler
        self.tiers = scheduler.caches.tiers
        self.guides = Guides(tokenizer, info.vocab_size, defaults.eos_token_ids)
        self.is_computing = False  # the last step ran the model
        self._identity = identity
        self._defaults = defaults
        self._runner = runner
        self._generations: dict[str, _Generation] = {}
        self._steps: deque[_Started] = deque()  # on the device
        self._speculator = speculator
        self._works_ahead = runner.works_ahead and not speculator  # a guess needs the token before it
        self._clock = clock
        self._last_step_end = 0.0
        self._epochs: dict[str, int] = {}

    @property
    def request_count(self) -> int:
        return len(self._generations)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.shares.flows)

    def cached_tokens(self, prompt: list[int], salt: bytes) -> int:
        return self.scheduler.caches.find(prompt, self._chain(salt)).offset

    def used_tokens(self) -> TierTokens:
        pool, tiers = self.scheduler.caches.pools[0], self.tiers
        blocks = pool.filled_blocks, tiers.blocks_in_ram, tiers.blocks_on_disk
        return TierTokens(*(count * pool.block_size for count in blocks))

    def add(self, request: Generate, borrow: Borrow | None = None) -> None:
        """Queue a request under a new id, or raise `InvalidRequestError` or `TooLateError`.

        `borrow` reaches its peer.
        """
        self.info.check(request.prompt, request.sampling)
        new_guide = self.guides.for_grammar(request.grammar) if request.grammar else None
        generation = _Generation(
            request,
            self._defaults.plan(request.sampling),
            request.allowance,
            new_guide,
            self._epoch_of(request),
        )
        first = self._open_choice(generation, 0)
        if request.retention:
            generation.retainer = Retainer(request.retention, first, self.scheduler.caches)
        if request.peer and borrow:
            offset = min(request.peer.tokens, len(request.prompt))
            first.offer = Offer(self.scheduler.caches.tail_names(first, offset), borrow)
        if request.is_under_way:
            self.scheduler.add_first([first])
        else:
            self.scheduler.add(first)
        self._generations[request.request_id] = generation

    def allow(self, request_id: str, allowance: Allowance) -> None:
        """It is no error if the request has ended."""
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
        for index, choice in generation.choices.items():
            if index not in generation.paused:
                self.scheduler.remove(choice.sequence)
        return [self._finish(generation, aborted=True)]

    def purge(self, epochs: dict[str, int]) -> None:
        self.tiers.purge(epochs)
        for owner, epoch in epochs.items():
            if self._speculator and epoch > self._epochs.get(owner, 0):
                self._epochs[owner] = epoch
                self._speculator.drafter.forget(owner)

    def step(self) -> list[Event]:
        self.tiers.tend(self._awaited_blocks)
        if not self._steps:
            self._start_step()
        if self._steps and self._works_ahead and self.scheduler.can_work_ahead:
            self._start_step()
        self.is_computing = bool(self._steps)
        return self._end_step(self._steps.popleft()) if self._steps else []

    def _start_step(self) -> None:
        if not (chunks := (step := self.scheduler.schedule()).chunks):
            return
        if self._speculator:
            self._speculator.draft(step, self.scheduler.make_room_for_draft)
            for chunk in chunks:
                self._generations[chunk.sequence.request_id].drafted_tokens += len(chunk.sequence.drafts)
        yields_token, size, now = [one.yields_token for one in chunks], step.size_with_drafts(), self._clock()
        self._steps.append(_Started(chunks, yields_token, self._runner.start(chunks), size, now))

    def _end_step(self, step: _Started) -> list[Event]:
        samples = iter(step.outcome.samples())
        drawn = [next(samples) if yields_token else None for yields_token in step.yields_token]
        taken = [pair for pair in zip(step.chunks, drawn, strict=True) if self.scheduler.take_back(pair[0])]
        events: list[Event] = []
        while accepted := [one for pair in taken if (one := self._take(*pair, step.outcome, events))]:
            taken = list(zip(accepted, step.outcome.samples_after(accepted), strict=True))
        began, self._last_step_end = max(step.at, self._last_step_end), self._clock()
        self.scheduler.pace.note_step(step.size, self._last_step_end - began)
        return events

    def _take(
        self, chunk: Chunk, sample: Sample | None, outcome: Outcome, events: list[Event]
    ) -> Chunk | None:
        """If the sample is the token that was drafted, returns its chunk, which is computed already."""
        sequence = chunk.sequence
        generation = self._generations[sequence.request_id]
        if not generation.started:
            generation.started = True
            generation.reused_tokens = chunk.start
            events.append(Started(sequence.request_id, chunk.start, sequence.transfer))
            if generation.retainer:
                generation.retainer.started()
        if sample and sequence.guide and sequence.guide.missed:
            sample, chunk = None, chunk._replace(stop=chunk.stop - 1)  # for its logits, once more
        generation.prefilled_tokens = max(
            generation.prefilled_tokens, min(chunk.stop, sequence.prompt_length)
        )
        if (passed := self.scheduler.commit(chunk)) and generation.retainer:
            generation.retainer.passed(passed)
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

    def _awaited_blocks(self) -> set[bytes]:
        retainers = (one.retainer for one in self._generations.values())
        return {block for retainer in retainers if retainer for block in retainer.wanted}

    def _extend(self, generation: _Generation, sequence: Sequence, sample: Sample) -> list[Event]:
        if not generation.is_prefilled:
            generation.is_prefilled = True
            if generation.retainer:
                generation.retainer.prefilled()
                generation.retainer = None
            # The other choices start only now, so that they find the prompt's blocks in the cache.
            others = range(1, generation.plan.params.n)
            self.scheduler.add_first([self._open_choice(generation, index) for index in others])
        choice = generation.choices[sequence.choice]
        delta = choice.append(sample)
        generation.output_tokens += len(delta.token_ids)
        if delta.finish_reason:
            self.scheduler.remove(sequence)
            del generation.choices[sequence.choice]
            self.scheduler.pace.note_reply(sequence.output_length)
            if self._speculator and generation.epoch == self._epoch_of(generation.request):
                self._speculator.drafter.finished(sequence)
        elif choice.must_wait(generation.allowance):
            self.scheduler.remove(sequence)
            generation.paused.add(sequence.choice)
        return [delta] if generation.choices else [delta, self._finish(generation, aborted=False)]

    def _open_choice(self, generation: _Generation, index: int) -> Sequence:
        request, max_tokens = generation.request, generation.plan.params.max_tokens
        sequence = Sequence(
            request_id=request.request_id,
            choice=index,
            tokens=list(request.prompt),
            prompt_length=len(request.prompt),
            plan=generation.plan,
            salt=request.salt,
            hashes=self._chain(request.salt),
            standing=request.standing,
            max_length=len(request.prompt) + max_tokens if max_tokens else self.info.max_model_len,
            guide=generation.new_guide() if generation.new_guide else None,
        )
        generation.choices[index] = Choice(sequence, self.tokenizer)
        generation.choices[index].end_at(generation.allowance)
        return sequence

    def _epoch_of(self, request: Generate) -> int:
        return self._epochs.get(request.standing.owner, 0)

    def _chain(self, salt: bytes) -> HashChain:
        return HashChain(salt, self._identity, self.info.block_size)

    def _finish(self, generation: _Generation, *, aborted: bool) -> Finished:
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
