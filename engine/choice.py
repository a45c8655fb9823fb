from engine.messages import Allowance, Candidate, Delta, FinishReason, TokenLogprobs
from engine.scheduler.sequence import Sample, Sequence
from engine.text.detokenizer import Detokenizer
from engine.text.tokenizer import Tokenizer


class Choice:
    """One reply as it is written: turns samples into deltas, and decides where it ends."""

    def __init__(self, sequence: Sequence, tokenizer: Tokenizer) -> None:
        self.sequence = sequence
        self._tokenizer = tokenizer
        self._text = Detokenizer(sequence.plan.params.stop)
        self._held_logprobs: list[TokenLogprobs] = []

    def end_at(self, allowance: Allowance | None) -> None:
        if allowance and allowance.final:
            sequence = self.sequence
            sequence.max_length = min(sequence.max_length, sequence.prompt_length + allowance.tokens)

    def must_wait(self, allowance: Allowance | None) -> bool:
        if allowance is None or allowance.final:
            return False
        return self.sequence.output_length >= allowance.tokens - 1

    def append(self, sample: Sample) -> Delta:
        sequence = self.sequence
        if sequence.max_length == sequence.prompt_length:
            return Delta(sequence.request_id, sequence.choice, [], "", [], "length")
        if sequence.guide and sequence.guide.banned is None:
            text = self._text.flush()
            return Delta(
                sequence.request_id, sequence.choice, [], text, self._held_logprobs, "grammar_failed"
            )
        sequence.tokens.append(sample.token_id)
        text = ""
        reason: FinishReason | None = None
        if sample.token_id in sequence.plan.end_token_ids:
            reason = "stop"
        else:
            self._hold_logprobs(sample)
            may_stop = sequence.output_length >= sequence.plan.params.min_tokens
            text = self._text.push(self._tokenizer.visible_bytes(sample.token_id), may_stop=may_stop)
            if self._text.stopped:
                reason = "stop"
            elif sequence.tokens_left <= 0:
                reason = "length"
            elif sequence.guide:
                sequence.guide.advance(sample.token_id)

        if reason and not self._text.stopped:
            text += self._text.flush()
            logprobs = self._held_logprobs
        else:
            logprobs = self._release_logprobs()
        return Delta(
            sequence.request_id,
            sequence.choice,
            [sample.token_id],
            text,
            logprobs,
            reason,
            self._text.stopped,
        )

    def _hold_logprobs(self, sample: Sample) -> None:
        if sample.logprob is not None:
            chosen, *top = (
                Candidate(token_id, self._tokenizer.token_bytes(token_id), logprob)
                for token_id, logprob in ((sample.token_id, sample.logprob), *sample.top_logprobs)
            )
            self._held_logprobs.append(TokenLogprobs(chosen, top, self._text.decoded_length))

    def _release_logprobs(self) -> list[TokenLogprobs]:
        # They spell out their tokens, so they wait with the text: a stop string must not leak through them.
        shown = [held for held in self._held_logprobs if held.text_offset < self._text.released_length]
        del self._held_logprobs[: len(shown)]
        return shown
