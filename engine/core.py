"""The engine's loop, free of torch: schedule, run the model, turn its samples into events."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from engine.cache.hashing import HashChain
from engine.choice import Choice
from engine.grammar.guide import Guide, Guides
from engine.messages import Allowance, Event, Finished, Generate, ModelInfo, Started, TierTokens
from engine.retention import Retainer
from engine.sampling.plan import GenerationDefaults, SamplingPlan
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Chunk, Sample, Sequence
from engine.text.tokenizer import Tokenizer


class Runner(Protocol):
    works_ahead: bool  # `start` returns at once, so the next step can be started while this one runs

    def start(self, chunks: list[Chunk]) -> Callable[[], list[Sample]]:
        """Compute the chunks' KV. The result waits for a sample for each that yields a token, in order."""


class _Step(NamedTuple):
    chunks: list[Chunk]
    yields_token: list[bool]
    samples: Callable[[], list[Sample]]


@dataclass(slots=True)
class _Generation:
    """One request in flight. Of the choices that have not ended, the scheduler has all but the `paused`."""

    request: Generate
    plan: SamplingPlan
    allowance: Allowance | None
    new_guide: Callable[[], Guide] | None
    choices: dict[int, Choice] = field(default_factory=dict)
    paused: set[int] = field(default_factory=set)
    retainer: Retainer | None = None
    started: bool = False
    is_prefilled: bool = False
    reused_tokens: int = 0
    prefilled_tokens: int = 0  # the most that ever had KV, so that preemption does not count twice
    output_tokens: int = 0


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
    ) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.scheduler = scheduler
        self.guides = Guides(tokenizer, info.vocab_size, defaults.eos_token_ids)
        self.is_computing = False  # the last step ran the model
        self._identity = identity
        self._defaults = defaults
        self._runner = runner
        self._generations: dict[str, _Generation] = {}
        self._steps: deque[_Step] = deque()  # on the device

    @property
    def request_count(self) -> int:
        return len(self._generations)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def cached_tokens(self, prompt: list[int], salt: bytes) -> int:
        cached, kept = self.scheduler.reusable(prompt, self._chain(salt))
        return (len(cached) + len(kept)) * self.info.block_size

    def used_tokens(self) -> TierTokens:
        pool, tiers = self.scheduler.pool, self.scheduler.tiers
        blocks = pool.filled_blocks, tiers.blocks_in_ram, tiers.blocks_on_disk
        return TierTokens(*(count * pool.block_size for count in blocks))

    def add(self, request: Generate) -> None:
        """Queue a request under an id that is not in flight, or raise `InvalidRequestError`."""
        self.info.check(request.prompt, request.sampling)
        new_guide = self.guides.for_grammar(request.grammar) if request.grammar else None
        generation = _Generation(request, self._defaults.plan(request.sampling), request.allowance, new_guide)
        self._generations[request.request_id] = generation
        first = self._open_choice(generation, 0)
        if request.retention:
            generation.retainer = Retainer(
                request.retention, first, self.scheduler.tiers, self.info.block_size
            )
        self.scheduler.add(first)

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

    def step(self) -> list[Event]:
        self.scheduler.tiers.tend(self._awaited_blocks)
        if not self._steps:
            self._start_step()
        if self._steps and self._runner.works_ahead and self.scheduler.can_work_ahead:
            self._start_step()
        self.is_computing = bool(self._steps)
        return self._end_step(self._steps.popleft()) if self._steps else []

    def _start_step(self) -> None:
        if chunks := self.scheduler.schedule():
            self._steps.append(
                _Step(chunks, [one.yields_token for one in chunks], self._runner.start(chunks))
            )

    def _end_step(self, step: _Step) -> list[Event]:
        samples = iter(step.samples())
        events: list[Event] = []
        for chunk, yields_token in zip(step.chunks, step.yields_token, strict=True):
            sample = next(samples) if yields_token else None
            if not self.scheduler.take_back(chunk):
                continue
            generation = self._generations[chunk.sequence.request_id]
            if not generation.started:
                generation.started = True
                generation.reused_tokens = chunk.start
                events.append(Started(chunk.sequence.request_id, chunk.start))
                if generation.retainer:
                    generation.retainer.started()
            if sample and chunk.sequence.guide and chunk.sequence.guide.missed:
                sample, chunk = None, chunk._replace(stop=chunk.stop - 1)  # for its logits, once more
            prefilled = min(chunk.stop, chunk.sequence.prompt_length)
            generation.prefilled_tokens = max(generation.prefilled_tokens, prefilled)
            self.scheduler.commit(chunk)
            if sample:
                events += self._extend(generation, chunk.sequence, sample)
        return events

    def _awaited_blocks(self) -> set[bytes]:
        queued = (one.retainer for one in self._generations.values() if not one.started)
        return {block for retainer in queued if retainer for block in retainer.awaited_blocks()}

    def _extend(self, generation: _Generation, sequence: Sequence, sample: Sample) -> list[Event]:
        if not generation.is_prefilled:
            generation.is_prefilled = True
            if generation.retainer:
                generation.retainer.prefilled()
            # The other choices start only now, so that they find the prompt's blocks in the cache.
            others = range(1, generation.plan.params.n)
            self.scheduler.add_first([self._open_choice(generation, index) for index in others])
        choice = generation.choices[sequence.choice]
        delta = choice.append(sample)
        generation.output_tokens += len(delta.token_ids)
        if delta.finish_reason:
            self.scheduler.remove(sequence)
            del generation.choices[sequence.choice]
        elif choice.must_wait(generation.allowance):
            self.scheduler.remove(sequence)
            generation.paused.add(sequence.choice)
        return [delta] if generation.choices else [delta, self._finish(generation, aborted=False)]

    def _open_choice(self, generation: _Generation, index: int) -> Sequence:
        request = generation.request
        sequence = Sequence(
            request_id=request.request_id,
            choice=index,
            tokens=list(request.prompt),
            prompt_length=len(request.prompt),
            plan=generation.plan,
            hashes=self._chain(request.salt),
            guide=generation.new_guide() if generation.new_guide else None,
        )
        generation.choices[index] = Choice(sequence, self.tokenizer, self.info.max_model_len)
        generation.choices[index].end_at(generation.allowance)
        return sequence

    def _chain(self, salt: bytes) -> HashChain:
        return HashChain(salt, self._identity, self.scheduler.pool.block_size)

    def _finish(self, generation: _Generation, *, aborted: bool) -> Finished:
        del self._generations[generation.request.request_id]
        return Finished(
            request_id=generation.request.request_id,
            reused_tokens=generation.reused_tokens,
            computed_prompt_tokens=generation.prefilled_tokens - generation.reused_tokens,
            output_tokens=generation.output_tokens,
            aborted=aborted,
        )
