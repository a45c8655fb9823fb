"""Applies a step's samples to the requests in flight, and makes their events."""

import logging

from saltgate.engine.core.generation import Generation
from saltgate.engine.core.interfaces import StepResult
from saltgate.engine.core.opening import ChoiceOpener
from saltgate.engine.messages import Event, Failed, Finished, PromptLogprobs, Sample, Started
from saltgate.engine.scheduler.scheduler import Scheduler
from saltgate.engine.scheduler.sequence import BROKEN, Sequence, TokenChunk
from saltgate.engine.speculation.speculator import Speculator

_log = logging.getLogger(__name__)

_Drawn = tuple[TokenChunk, list[Sample]]
"""A chunk, with the sample after it and those after its drafts."""


class Replies:
    """Extends the replies of the `generations`, by request id, and takes out each one that ends."""

    def __init__(
        self,
        generations: dict[str, Generation],
        scheduler: Scheduler,
        opener: ChoiceOpener,
        speculator: Speculator | None,
    ) -> None:
        self._generations = generations
        self._scheduler = scheduler
        self._opener = opener
        self._speculator = speculator
        self.prompt_tokens = self.output_tokens = 0  # that were computed for all requests so far

    def advance(self, chunks: list[TokenChunk], outcome: StepResult) -> list[Event]:
        """Waits for a step, and takes in those of its `chunks`. A broken sample fails its request."""
        samples = outcome.samples()
        drawn = [(one, samples.get(one.sequence, [])) for one in chunks if self._scheduler.collect(one)]
        events: list[Event] = []
        if any(chunk.scored for chunk, _ in drawn):
            scores = outcome.prompt_samples()
            drawn = [(chunk, own if _score(chunk, scores, events) else [BROKEN]) for chunk, own in drawn]
        while drawn:
            broken = {chunk.sequence.request_id for chunk, own in drawn if own and own[0] is BROKEN}
            events += map(self._fail, broken)
            sound = [pair for pair in drawn if pair[0].sequence.request_id not in broken]
            drawn = [one for pair in sound if (one := self._take(*pair, events))]
        return events

    def abort(self, request_id: str) -> Finished:
        return self._drop(request_id).finished(aborted=True)

    def _take(self, chunk: TokenChunk, samples: list[Sample], events: list[Event]) -> _Drawn | None:
        """Commits a chunk and appends its first sample. If that was the draft, returns the draft's turn."""
        sequence = chunk.sequence
        generation = self._generations[sequence.request_id]
        if chunk.yields_token and not samples:
            chunk = chunk._replace(stop=chunk.stop - 1)  # its mask was late, so it needs those logits again
        self._commit(generation, chunk, events)
        drafts, sequence.drafts = sequence.drafts, []
        if samples:
            events += self._extend(generation, sequence, samples[0])
        # Without blocks it has ended, or waits for its allowance.
        if not (self._speculator and drafts and sequence.blocks):
            return None
        if not (samples and self._speculator.check(sequence, drafts[0], samples[0].token_id) and samples[1:]):
            self._scheduler.caches.roll_back(sequence)
            return None
        generation.accepted_tokens += 1
        sequence.drafts = drafts[1:]
        return self._scheduler.accept_draft(chunk), samples[1:]

    def _commit(self, generation: Generation, chunk: TokenChunk, events: list[Event]) -> None:
        sequence = chunk.sequence
        if not generation.started:
            generation.started = True
            generation.reused_tokens = chunk.start
            events.append(Started(sequence.request_id, chunk.start, sequence.transfer))
            if generation.retention:
                generation.retention.started()
        prefilled = min(chunk.stop, sequence.prompt_length)
        self.prompt_tokens += max(0, prefilled - chunk.start)
        generation.prefilled_tokens = max(generation.prefilled_tokens, prefilled)
        if (passed := self._scheduler.commit(chunk)) and generation.retention:
            generation.retention.passed(passed)

    def _extend(self, generation: Generation, sequence: Sequence, sample: Sample) -> list[Event]:
        if not generation.is_prefilled:
            generation.is_prefilled = True
            if generation.retention:
                generation.retention.prefilled()
                generation.retention = None
            # The other choices start only now, so that they find the prompt's blocks in the cache.
            others = range(1, generation.plan.params.n)
            self._scheduler.add_first([self._opener.open(generation, index) for index in others])
        choice = generation.choices[sequence.choice]
        delta = choice.append(sample)
        generation.output_tokens += len(delta.token_ids)
        self.output_tokens += len(delta.token_ids)
        if delta.finish_reason:
            self._scheduler.remove(sequence)
            del generation.choices[sequence.choice]
            self._scheduler.limits.note_reply(sequence.output_length)
            if self._speculator and not generation.is_purged:
                self._speculator.finished(sequence)
        elif choice.must_wait(generation.allowance):
            self._scheduler.remove(sequence)
            generation.paused.add(sequence.choice)
        if generation.choices:
            return [delta]
        return [delta, self._generations.pop(sequence.request_id).finished(aborted=False)]

    def _fail(self, request_id: str) -> Failed:
        _log.error("the model's logits are NaN or infinite; try another --dtype (%s)", request_id)
        self._drop(request_id)
        return Failed(request_id, "The model's output was not a number.")

    def _drop(self, request_id: str) -> Generation:
        generation = self._generations.pop(request_id)
        if generation.retention:
            generation.retention.release()
        for index, choice in generation.choices.items():
            if index not in generation.paused:
                self._scheduler.remove(choice.sequence)
            if choice.sequence.matcher:
                choice.sequence.matcher.cancel()
        return generation


def _score(chunk: TokenChunk, scores: dict[Sequence, list[Sample]], events: list[Event]) -> bool:
    """Reports the logprobs of a chunk of a prompt, if it has any. Returns false if they are NaN."""
    sequence, scored = chunk.sequence, chunk.scored
    if not scored:
        return True
    if BROKEN in scores[sequence]:
        return False
    sequence.unscored = range(scored.stop, sequence.unscored.stop)
    events.append(PromptLogprobs(sequence.request_id, scored.start + 1, scores[sequence]))
    return True
