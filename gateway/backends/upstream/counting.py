"""Token counts where the upstream gives none: before a request, and when its stream is interrupted."""

from billing.tokens import Tokens
from gateway.backends.interface import Conversation, Prompt, Rendered, Work
from gateway.backends.upstream.wire import Usage

_BYTES_PER_TOKEN = 4
# For what a chat template adds: its markers, and perhaps a system prompt of its own.
_TOKENS_PER_MESSAGE = 8
_TOKENS_PER_PROMPT = 64


def bound_without_tokenizer(prompt: Prompt) -> Rendered:
    """No token is shorter than a byte."""
    if isinstance(prompt, list):
        return Rendered(prompt, len(prompt))
    markers = _TOKENS_PER_MESSAGE * len(prompt.messages) if isinstance(prompt, Conversation) else 0
    return Rendered(prompt, _size(prompt) + markers + _TOKENS_PER_PROMPT, is_exact=False)


class Tally:
    """One call's usage so far, by the upstream's running figures where it sends them."""

    def __init__(self, rendered: Rendered, choices: int) -> None:
        self.produced = [0] * choices
        self.final: Usage | None = None
        self._rendered = rendered
        self._running: Usage | None = None

    def add(self, choice: int, running: Usage | None, *, has_content: bool) -> None:
        """Without running figures, an event that has content is one token."""
        if running and running.completion_tokens:
            self._running = running
            self.produced[choice] = running.completion_tokens
        else:
            self.produced[choice] += has_content

    def work(self, *, aborted: bool) -> Work:
        output = sum(self.produced)
        if usage := self.final:
            is_guess = bool(output) and not usage.completion_tokens
            return Work(usage.with_output(usage.completion_tokens or output), aborted, estimated=is_guess)
        if aborted and not output:
            return Work(Tokens(), aborted)  # it may never have left the upstream's queue
        if self._running:
            return Work(self._running.with_output(output), aborted)
        prompt = self._rendered.prompt
        if self._rendered.is_exact or isinstance(prompt, list):
            uncached = self._rendered.tokens
        else:
            uncached = -(-_size(prompt) // _BYTES_PER_TOKEN)
        return Work(Tokens(uncached, output=output), aborted, estimated=True)


def _size(prompt: Conversation | str) -> int:
    texts = (
        [prompt] if isinstance(prompt, str) else (text for one in prompt.messages for text in one.values())
    )
    return sum(len(text.encode()) for text in texts)
