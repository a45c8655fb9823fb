"""Token counts where the upstream gives none: before a request, and when its stream is interrupted."""

from saltgate.gateway.backends.interface import BackendUsage, Job, Rendered
from saltgate.gateway.backends.upstream.wire import ChunkChoice, PromptDetails, ReportedUsage
from saltgate.gateway.prompts import Conversation, Prompt

_BYTES_PER_TOKEN = 4
_BYTES_PER_LONG_TOKEN = 6
_SAFE_MAX_TOKENS = 4096  # for an upstream that does not state its context
# For what a chat template adds: its markers, and perhaps a system prompt of its own.
_TOKENS_PER_MESSAGE = 8
_TOKENS_PER_PROMPT = 64
_TOKENS_FOR_TOOLS = 256


def bound_without_tokenizer(prompt: Prompt) -> Rendered:
    """Bounds a prompt's tokens by its bytes, since no token is shorter than one."""
    if isinstance(prompt, list):
        return Rendered(prompt, len(prompt))
    texts, added = [prompt] if isinstance(prompt, str) else prompt.chat.texts(), _TOKENS_PER_PROMPT
    if isinstance(prompt, Conversation):
        added += _TOKENS_PER_MESSAGE * len(prompt.messages) + (_TOKENS_FOR_TOOLS if prompt.tools else 0)
    size = sum(len(text.encode()) for text in texts)
    return Rendered(prompt, size + added, estimate=-(-size // _BYTES_PER_TOKEN))


def max_tokens_for(job: Job, context: int | None) -> int | None:
    """Where the upstream is told to end. It refuses a number that its context cannot hold."""
    if job.sampling.max_tokens or not (affordable := job.affordable_tokens):
        return job.sampling.max_tokens
    if context is None:
        return affordable if affordable <= _SAFE_MAX_TOKENS else None
    fits = min(affordable, context - job.rendered.tokens)
    return fits if affordable < context and fits >= job.control.allowance.tokens else None


class UsageCounter:
    """One call's usage so far, by the upstream's own figures where it sends them."""

    def __init__(self, rendered: Rendered, choices: int) -> None:
        self.produced = [0] * choices
        self._rendered = rendered
        self._bytes = [0] * choices
        self._latest: ReportedUsage | None = None  # for its prompt
        self._total_output: int | None = None
        self._has_running_usage = False

    def add(self, event: ChunkChoice, text: str, usage: ReportedUsage | None) -> None:
        """Counts an event. Usage beside a choice is that choice's so far, unless only its end has any."""
        choice = event.index
        if usage and usage.completion_tokens and (self._has_running_usage or not event.finish_reason):
            self._latest, self._has_running_usage, self._total_output = usage, True, None
            self.produced[choice] = usage.completion_tokens
        elif text:
            self._bytes[choice] += len(text.encode())
            by_size = self._bytes[choice] // _BYTES_PER_LONG_TOKEN
            self.produced[choice], self._total_output = max(self.produced[choice] + 1, by_size), None

    def add_total(self, usage: ReportedUsage, *, stands_alone: bool) -> None:
        """Takes usage that is for the whole call. It holds until more is produced."""
        if not (usage.prompt_tokens or usage.completion_tokens):
            return  # some servers fill it with zeros or nulls until they know
        self._latest = usage
        if stands_alone or not self._has_running_usage:
            self._total_output = usage.completion_tokens or None

    def cut(self, choice: int, tokens: int) -> None:
        """Ends a choice at `tokens`. Its last event may have brought more, which are not charged."""
        self.produced[choice], self._total_output = tokens, None

    def usage(self, *, aborted: bool) -> BackendUsage:
        output = self._total_output or sum(self.produced)
        if aborted and not output:
            return BackendUsage(aborted=True)  # it may never have left the upstream's queue
        usage = self._latest or ReportedUsage()
        prompt = usage.prompt_tokens or self._rendered.likely_tokens
        cached = min((usage.prompt_tokens_details or PromptDetails()).cached_tokens or 0, prompt)
        knows_output = bool(self._total_output or self._has_running_usage or not output)
        estimated = not (usage.prompt_tokens and knows_output)
        return BackendUsage(prompt - cached, cached, output, aborted, estimated)
