"""Turns one choice's sampled tokens into its reply."""

from saltgate.engine.messages import Allowance, Delta, FinishReason, Sample, TokenLogprobs
from saltgate.engine.scheduler.sequence import Sequence
from saltgate.engine.text.detokenizer import Detokenizer
from saltgate.engine.text.tokenizer import Tokenizer


class ChoiceWriter:
    """Makes a delta of each sample, with its text and logprobs, and decides where the reply ends."""

    def __init__(self, sequence: Sequence, tokenizer: Tokenizer, *, begins_text: bool) -> None:
        self.sequence = sequence
        self._tokenizer = tokenizer
        self._drops_space = begins_text and tokenizer.drops_first_space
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
        whose = sequence.request_id, sequence.choice
        if sequence.max_length == sequence.prompt_length:
            return Delta(*whose, [], "", [], "length")
        if sequence.matcher and sequence.matcher.banned is None:
            return Delta(*whose, [], self._text.flush(), self._held_logprobs, "grammar_failed")
        sequence.tokens.append(sample.token_id)
        text = ""
        reason: FinishReason | None = None
        # Clients of an echo find the prompt's end by counting back, so every token has its logprobs there.
        reports_all = sequence.plan.params.echo
        if sample.token_id in sequence.plan.end_token_ids:
            reason = "stop"
            if reports_all:
                self._hold_logprobs(sample)
        else:
            self._hold_logprobs(sample)
            may_stop = sequence.output_length >= sequence.plan.params.min_tokens
            visible = self._tokenizer.visible_bytes(sample.token_id)
            text = self._text.push(self._as_shown(visible), may_stop=may_stop)
            self._drops_space &= not visible
            if sequence.reasoning:
                sequence.reasoning.advance(sample.token_id)
            if self._text.stopped:
                reason = "stop"
            elif sequence.tokens_left <= 0:
                reason = "length"
            elif sequence.matcher:
                sequence.matcher.advance(sample.token_id)

        if reason and not self._text.stopped:
            text += self._text.flush()
        is_last = reason and (reports_all or not self._text.stopped)
        logprobs = self._held_logprobs if is_last else self._release_logprobs()
        return Delta(*whose, [sample.token_id], text, logprobs, reason, self._text.stopped)

    def _as_shown(self, token: bytes) -> bytes:
        return token.removeprefix(b" ") if self._drops_space else token

    def _bytes_of(self, token_id: int) -> bytes:
        return self._as_shown(self._tokenizer.token_bytes(token_id))

    def _hold_logprobs(self, sample: Sample) -> None:
        if sample.logprob is not None:
            self._held_logprobs.append(TokenLogprobs.of(sample, self._bytes_of, self._text.decoded_length))

    def _release_logprobs(self) -> list[TokenLogprobs]:
        # They spell out their tokens, so they wait with the text: a stop string must not leak through them.
        shown = [held for held in self._held_logprobs if held.text_offset < self._text.released_length]
        del self._held_logprobs[: len(shown)]
        return shown
