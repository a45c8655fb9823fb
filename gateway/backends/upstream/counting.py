"""A call's token counts: from the upstream's reports, and where it gives none, by the size of the text."""

from saltgate.gateway.backends.interface import BackendUsage, Job, Rendered
from saltgate.gateway.backends.upstream.wire import ReportedUsage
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
    """Where the upstream is told to end. It may refuse a number that its context cannot hold."""
    wanted = job.sampling.max_tokens
    if wanted and job.fits_context and context:
        room = context - job.rendered.likely_tokens
        return min(wanted, room) if room > job.sampling.min_tokens else None
    if wanted is not None or not (affordable := job.affordable_tokens):
        return wanted
    if context is None:
        return affordable if affordable <= _SAFE_MAX_TOKENS else None
    fits = min(affordable, context - job.rendered.tokens)
    return fits if affordable < context and fits >= job.control.allowance.tokens else None


class UsageCounter:
    """One call's usage so far, by the upstream's own figures where it sends them.

    A report beside a choice is that choice's so far, unless only an end has any. One that stands alone is the
    whole call's, unless each follows the end of one choice: then each is that choice's.
    """

    def __init__(self, rendered: Rendered, choices: int) -> None:
        self.produced = [0] * choices
        self._rendered = rendered
        self._bytes = [0] * choices
        self._first: ReportedUsage | None = None  # often the only one before the last that tells of the cache
        self._latest: ReportedUsage | None = None
        self._has_running_usage = False
        self._totals: list[ReportedUsage] = []
        self._is_total_current = False  # nothing was produced after it
        self._ended = 0
        self._is_by_choice = True

    def add(self, choice: int, text: str, usage: ReportedUsage | None, *, is_last: bool) -> None:
        """Counts an event of one choice."""
        if usage and not self._first and usage.prompt:
            self._first = usage
        if (
            usage
            and (self._has_running_usage or not is_last)
            and (count := usage.completion_tokens or usage.output)
        ):
            self._latest, self._has_running_usage, self._is_total_current = usage, True, False
            self.produced[choice] = count
        elif text:
            self._bytes[choice] += len(text.encode())
            by_size = self._bytes[choice] // _BYTES_PER_LONG_TOKEN
            self.produced[choice], self._is_total_current = max(self.produced[choice] + 1, by_size), False
        self._ended += is_last

    def add_total(self, usage: ReportedUsage, *, stands_alone: bool) -> None:
        """Takes a report that is not a running one. It holds until more is produced."""
        if not (usage.prompt or usage.output):
            return  # some servers fill it with zeros or nulls until they know
        self._latest, self._first = usage, self._first or usage
        if stands_alone or not self._has_running_usage:
            self._is_by_choice &= self._ended == len(self._totals) + 1
            self._totals = [*self._totals, usage] if self._is_by_choice else [usage]
            self._is_total_current = True

    def cut(self, choice: int, tokens: int) -> None:
        """Ends a choice at `tokens`. Its last event may have brought more, which are not charged."""
        self.produced[choice], self._is_total_current = tokens, False

    @property
    def reasoning_tokens(self) -> int:
        return sum(total.reasoning for total in self._totals)

    def usage(self, *, aborted: bool) -> BackendUsage:
        is_whole = self._is_total_current and not (aborted and len(self.produced) > 1)
        reported = sum(total.output for total in self._totals) if is_whole else 0
        if self._has_running_usage and not reported and self._latest and len(self.produced) == 1:
            reported = self._latest.output if self.produced[0] == self._latest.completion_tokens else 0
        output = reported or sum(self.produced)
        if aborted and not output:
            return BackendUsage(aborted=True)  # it may never have left the upstream's queue
        first, latest = self._first or ReportedUsage(), self._latest or ReportedUsage()
        prompt = (told := latest.prompt or first.prompt) or self._rendered.likely_tokens
        # A further choice finds the prompt that the first has just computed.
        cached = (
            min(total.cached for total in self._totals)
            if len(self._totals) > 1
            else latest.cached or first.cached
        )
        knows_output = bool(reported or self._has_running_usage or not output)
        return BackendUsage(
            prompt - min(cached, prompt), min(cached, prompt), output, aborted, not (told and knows_output)
        )
