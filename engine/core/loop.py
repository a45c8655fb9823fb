"""The engine's loop, free of torch: schedule, run the model, turn its samples into events."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from saltgate.engine.cache.retention import RetentionTracker, renew
from saltgate.engine.cache.sequence import CachedSequence
from saltgate.engine.cache.transfers import FetchRemote, PeerPages
from saltgate.engine.core.generation import Generation
from saltgate.engine.core.interfaces import Runner, StepResult, Vision
from saltgate.engine.core.opening import ChoiceOpener
from saltgate.engine.core.replies import Replies
from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.grammar.matcher import GrammarCompiler
from saltgate.engine.messages import (
    Allowance,
    Event,
    Generate,
    LeaseRoom,
    Load,
    ModelInfo,
    Occupancy,
    Pixels,
    Probe,
    Started,
    TierTokens,
)
from saltgate.engine.scheduler.sampling_plan import GenerationDefaults
from saltgate.engine.scheduler.scheduler import Scheduler
from saltgate.engine.scheduler.step import ScheduledStep
from saltgate.engine.scheduler.step_times import StepSize
from saltgate.engine.speculation.speculator import Speculator
from saltgate.engine.text.bad_words import BadWords
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.engine.vision.tiles import PromptTile


class _RunningStep(NamedTuple):
    scheduled: ScheduledStep
    outcome: StepResult
    size: StepSize
    at: float
    starting_seconds: float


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
        offloaded_bytes_read: Callable[[], int] = int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.scheduler = scheduler
        self.tiers = scheduler.caches.tiers
        self.grammars = GrammarCompiler(tokenizer, info.vocab_size, defaults.eos_token_ids)
        self.offloaded_bytes_read = offloaded_bytes_read
        self.is_computing = False  # the last step ran the model
        self._defaults = defaults
        self._runner = runner
        self._vision = vision
        self._generations: dict[str, Generation] = {}
        self._opener = ChoiceOpener(info, identity, tokenizer, vision.resources if vision else None)
        self._replies = Replies(self._generations, scheduler, self._opener, speculator)
        self._steps: deque[_RunningStep] = deque()  # on the device, or in the pipeline
        self._speculator = speculator
        self._stages = scheduler.limits.stages
        self._works_ahead = runner.works_ahead and self._stages == 1
        self._clock = clock
        self._last_step_end = 0.0
        self._epochs: dict[str, int] = {}
        self._id = secrets.token_hex(8)

    @property
    def request_count(self) -> int:
        return len(self._generations)

    @property
    def load(self) -> Load:
        scheduler, replies = self.scheduler, self._replies
        waiting = sum(len(queue.waiting) for queue in scheduler.shares.queues.values())
        running, capacity = len(scheduler.running), scheduler.limits.max_running
        return Load(self._id, running, waiting, capacity, replies.prompt_tokens, replies.output_tokens)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.shares.queues or (self._stages > 1 and self._steps))

    def cached_tokens(self, prompt: list[int], salt: bytes, tiles: Iterable[PromptTile] = ()) -> int:
        return self.scheduler.caches.find(prompt, self._opener.chain(salt, tiles), len(prompt) - 1).offset

    def renew(self, probe: Probe) -> None:
        if probe.renewed:
            prompt, hashes = list(probe.prompt), self._opener.chain(probe.salt, probe.tiles)
            sequence = CachedSequence(tokens=prompt, prompt_length=len(prompt), hashes=hashes)
            renew(probe.renewed, sequence, self.scheduler.caches)

    def occupancy(self) -> Occupancy:
        size, taken = self.info.keepable_tokens, self.tiers.room.blocks_taken() * self.info.block_size
        room, read = LeaseRoom(size, taken, max(0, size - taken)), self.offloaded_bytes_read()
        return Occupancy(self.used_tokens(), room, self.tiers.has_room, self.request_count, read, self.load)

    def used_tokens(self) -> TierTokens:
        pool, tiers = self.scheduler.caches.pools[0], self.tiers
        blocks = pool.filled_blocks, tiers.blocks_in_ram, tiers.blocks_on_disk
        return TierTokens(*(count * pool.block_size for count in blocks))

    def add(self, request: Generate, fetch_remote: FetchRemote | None = None) -> None:
        """Queues a request under a new id. `fetch_remote` gets pages from the request's peer.

        Raises `InvalidRequestError`, `NoRoomError` or `TooLateError` to refuse it.
        """
        self.info.check(request.prompt, request.sampling)
        if request.tiles and not self._vision:
            raise InvalidRequestError("This model takes no images.", param="messages")
        owner = request.scheduling.owner
        new_matcher = self.grammars.for_grammar(request.grammar, owner) if request.grammar else None
        plan = self._defaults.plan(request.sampling)
        bad_words = BadWords(request.bad_words) if request.bad_words else None
        generation = Generation(request, plan, request.allowance, new_matcher, bad_words)
        first = self._opener.open(generation, 0)
        if request.is_to_be_scored:
            first.unscored = range(len(request.prompt) - 1)
        if request.retention:
            room_blocks = self.info.keepable_tokens // self.info.block_size
            generation.retention = RetentionTracker(
                request.retention, first, self.scheduler.caches, room_blocks
            )
        if request.peer and fetch_remote:
            offset = min(request.peer.tokens, len(request.prompt))
            first.peer_pages = PeerPages(self.scheduler.caches.tail_names(first, offset), fetch_remote)
        if request.is_under_way:
            self.scheduler.add_first([first])
        else:
            self.scheduler.add(first)
        if generation.retention:
            generation.retention.reserve()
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
        return [self._replies.abort(request_id)] if request_id in self._generations else []

    def purge(self, epochs: dict[str, int]) -> None:
        self.tiers.purge(epochs)
        for owner, epoch in epochs.items():
            if epoch > self._epochs.get(owner, 0):
                self._epochs[owner] = epoch
                for generation in self._generations.values():
                    generation.is_purged |= generation.request.scheduling.owner == owner
                if self._speculator:
                    self._speculator.forget(owner)
                if self._vision:
                    self._vision.resources.tails.forget(owner)

    def step(self) -> list[Event]:
        self.tiers.poll()
        self.is_computing = False
        if self._stages > 1:
            events = self._step_pipeline()
        else:
            if not self._steps:
                self._start_step()
            events = self._end_step() if self._steps else []
        if self._vision and (wanted := self._vision.resources.wanted):
            events[:0] = wanted
            wanted.clear()
        return events

    def _start_step(self) -> None:
        step = self.scheduler.schedule()
        self.is_computing |= bool(step.size.tokens)
        # A draft needs the token before it, which only a step that works ahead lacks.
        if step.chunks and self._speculator and not (self._works_ahead and self._steps):
            self._draft(step, self._speculator)
        size, now = step.size_with_drafts(), self._clock()
        if self._vision and step.tile_work:
            self._vision.encode(step.tile_work)
        if step.chunks:
            outcome = self._runner.start(step.chunks)
            self._steps.append(_RunningStep(step, outcome, size, now, self._clock() - now))
        elif step.tile_work:
            self.scheduler.limits.note_step(size, self._clock() - now)

    def _draft(self, step: ScheduledStep, speculator: Speculator) -> None:
        if self._works_ahead and not speculator.outweighs_overlap(step):
            return
        speculator.draft(step, self.scheduler.make_room_for_draft)
        for sequence, _, _ in step.chunks:
            self._generations[sequence.request_id].drafted_tokens += len(sequence.drafts)
            if sequence.matcher and sequence.drafts:
                sequence.matcher.look_ahead(sequence.draft_ids)

    def _end_step(self) -> list[Event]:
        """Draws the oldest step's tokens, and starts the next step before it waits for them.

        Only the draw needs the tokens before it on the host. So the device runs the model for one step while
        the host takes in the one before, and works out its masks and penalties.
        """
        step, self.is_computing = self._steps[0], True
        chunks = [one for one in step.scheduled.chunks if one.is_current]
        step.outcome.draw([one for one in chunks if one.yields_token])
        if self._works_ahead and self._may_follow(step.scheduled):
            self._start_step()
        events = self._replies.advance(chunks, self._steps.popleft().outcome)
        began, self._last_step_end = max(step.at, self._last_step_end), self._clock()
        if chunks:  # or it may have ended long ago, while the engine was idle
            self.scheduler.limits.note_step(step.size, self._last_step_end - began)
        return _timed(events, self._last_step_end - began)

    def _step_pipeline(self) -> list[Event]:
        """Ends the oldest micro-batch. The first stage waits, so the next starts before events are sent."""
        self._fill_pipeline()
        if not self._steps:
            return []
        step, self.is_computing, began = self._steps[0], True, self._clock()
        chunks = [one for one in step.scheduled.chunks if one.is_current]
        step.outcome.draw([one for one in chunks if one.yields_token])
        events = self._replies.advance(chunks, self._steps.popleft().outcome)
        self.tiers.transfers.release_loads()
        earlier = self._runner.earlier_stages
        assert earlier
        own_seconds = step.starting_seconds + self._clock() - began - earlier.waited_seconds
        if chunks:
            self.scheduler.limits.note_step(
                step.size, self._stages * max(own_seconds, earlier.slowest_seconds)
            )
        self._fill_pipeline()
        return _timed(events, self._clock() - step.at)

    def _fill_pipeline(self) -> None:
        """Starts micro-batches until each stage has one. Only an empty pipeline preempts to make one."""
        while (count := len(self._steps)) < self._stages and (
            not count or self.scheduler.can_add_micro_batch
        ):
            self._start_step()
            if len(self._steps) == count:
                return
            self.tiers.transfers.hold_loads()

    def _may_follow(self, step: ScheduledStep) -> bool:
        """Whether the next step can start before this one has ended, and would lose no good drafts by it."""
        is_able = self.scheduler.can_work_ahead
        return is_able and not (self._speculator and self._speculator.outweighs_overlap(step))


def _timed(events: list[Event], step_seconds: float) -> list[Event]:
    return [replace(one, computed_seconds=step_seconds) if type(one) is Started else one for one in events]
