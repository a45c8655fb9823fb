"""Token counts where the upstream gives none: before a request, and when its stream is interrupted."""

from billing.tokens import Tokens
from gateway.backends.interface import Conversation, Job, Prompt, Rendered, Work
from gateway.backends.upstream.wire import PromptDetails, Usage

_BYTES_PER_TOKEN = 4
_BYTES_PER_LONG_TOKEN = 6
_SAFE_MAX_TOKENS = 4096  # for an upstream that does not state its context
# For what a chat template adds: its markers, and perhaps a system prompt of its own.
_TOKENS_PER_MESSAGE = 8
_TOKENS_PER_PROMPT = 64
_TOKENS_FOR_TOOLS = 256


def bound_without_tokenizer(prompt: Prompt) -> Rendered:
    """No token is shorter than a byte."""
    if isinstance(prompt, list):
        return Rendered(prompt, len(prompt))
    markers = _TOKENS_PER_MESSAGE * len(prompt.messages) if isinstance(prompt, Conversation) else 0
    markers += _TOKENS_FOR_TOOLS if isinstance(prompt, Conversation) and prompt.tools else 0
    return Rendered(prompt, _size(prompt) + markers + _TOKENS_PER_PROMPT, is_exact=False)


def likely_tokens(prompt: Conversation | str) -> int:
    return -(-_size(prompt) // _BYTES_PER_TOKEN)


def max_tokens_for(job: Job, context: int | None) -> int | None:
    """Where the upstream is told to end. It refuses a number that its context cannot hold."""
    if job.sampling.max_tokens or not (affordable := job.affordable_tokens):
        return job.sampling.max_tokens
    if context is None:
        return affordable if affordable <= _SAFE_MAX_TOKENS else None
    fits = min(affordable, context - job.rendered.tokens)
    return fits if affordable < context and fits >= job.allowance.tokens else None


class Tally:
    """One call's usage so far, by the upstream's own figures where it sends them."""

    def __init__(self, rendered: Rendered, choices: int) -> None:
        self.produced = [0] * choices
        self._rendered = rendered
        self._bytes = [0] * choices
        self._latest: Usage | None = None  # for its prompt
        self._total_output: int | None = None
        self._has_running_usage = False

    def add(self, choice: int, text: str, usage: Usage | None, *, ends_it: bool) -> None:
        """Usage beside a choice is that choice's so far, unless it comes only with the choice's end."""
        if usage and usage.completion_tokens and (self._has_running_usage or not ends_it):
            self._latest, self._has_running_usage, self._total_output = usage, True, None
            self.produced[choice] = usage.completion_tokens
        elif text:
            self._bytes[choice] += len(text.encode())
            by_size = self._bytes[choice] // _BYTES_PER_LONG_TOKEN
            self.produced[choice], self._total_output = max(self.produced[choice] + 1, by_size), None

    def add_total(self, usage: Usage, *, stands_alone: bool) -> None:
        """It holds for the whole call, until more is produced."""
        self._latest = usage
        if stands_alone or not self._has_running_usage:
            self._total_output = usage.completion_tokens or None

    def cut(self, choice: int, tokens: int) -> None:
        """An event may bring several tokens, and those past the money are not charged."""
        self.produced[choice], self._total_output = tokens, None

    def work(self, *, aborted: bool) -> Work:
        output = self._total_output or sum(self.produced)
        if aborted and not output:
            return Work(Tokens(), aborted)  # it may never have left the upstream's queue
        usage = self._latest or Usage()
        prompt = usage.prompt_tokens or self._likely_prompt_tokens()
        cached = min((usage.prompt_tokens_details or PromptDetails()).cached_tokens or 0, prompt)
        knows_output = bool(self._total_output or self._has_running_usage or not output)
        estimated = not (usage.prompt_tokens and knows_output)
        return Work(Tokens(prompt - cached, cached, output=output), aborted, estimated)

    def _likely_prompt_tokens(self) -> int:
        prompt = self._rendered.prompt
        if self._rendered.is_exact or isinstance(prompt, list):
            return self._rendered.tokens
        return likely_tokens(prompt)


def _size(prompt: Conversation | str) -> int:
    return sum(len(text.encode()) for text in ([prompt] if isinstance(prompt, str) else prompt.texts()))
