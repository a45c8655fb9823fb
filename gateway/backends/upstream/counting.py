"""A call's token counts: from the upstream's reports, and where it gives none, by the size of the text."""

from collections import deque

from saltgate.engine.sampling_params import LARGEST_COUNT
from saltgate.gateway.backends.interface import BackendUsage, Job, Rendered
from saltgate.gateway.backends.upstream.wire import Counts
from saltgate.gateway.prompts import Conversation, Prompt

_NO_USAGE = Counts()
_BYTES_PER_TOKEN = 4
_BYTES_PER_LONG_TOKEN = 6
_SAFE_MAX_TOKENS = 4096  # for an upstream that does not state its context
# For what a chat template adds: its markers, and perhaps a system prompt of its own.
_TOKENS_PER_MESSAGE = 8
_TOKENS_PER_PROMPT = 64
_TOKENS_FOR_TOOLS = 256
# For the bounds on what an upstream reports, which no honest count should reach.
_MOST_ADDED_TO_A_PROMPT = 4096
_MOST_ADDED_TO_A_REPLY = 64
_LONGEST_REPLY = 2**18  # if the upstream does not state its context


def bound_without_tokenizer(prompt: Prompt) -> Rendered:
    """Bounds a prompt's tokens by its bytes, since no token is shorter than one."""
    if isinstance(prompt, list):
        return Rendered(prompt, len(prompt))
    texts, added = [prompt] if isinstance(prompt, str) else prompt.chat.texts(), _TOKENS_PER_PROMPT
    if isinstance(prompt, Conversation):
        added += _TOKENS_PER_MESSAGE * len(prompt.messages) + (_TOKENS_FOR_TOOLS if prompt.tools else 0)
    size = sum(len(text.encode()) for text in texts)
    return Rendered(prompt, size + added, estimate=-(-size // _BYTES_PER_TOKEN))


def most_prompt_tokens(rendered: Rendered, sent_bytes: int) -> int:
    """The most that an upstream may count. Its tokenizer may differ, and its template may show any field."""
    return 2 * rendered.tokens + sent_bytes + _MOST_ADDED_TO_A_PROMPT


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

    A report beside a choice is a running one, unless only an end has any. The others are totals. With several
    choices a server may count each apart or all together, and what was seen to come tells which.
    A count of output that the call cannot have made is taken as not sent.
    """

    def __init__(self, rendered: Rendered, choices: int, max_tokens: int | None, context: int | None) -> None:
        self.impossible_output = 0  # the last such count
        self.produced = [0] * choices
        self.stopped_choices = 0  # each has an end token that no event showed
        self.has_total = False  # and nothing was produced after it
        self._rendered = rendered
        self._most_with_reasoning = choices * max(context or _LONGEST_REPLY, max_tokens or 0)
        self._most_output = self._most_with_reasoning if max_tokens is None else choices * max_tokens
        self._slack = choices * _MOST_ADDED_TO_A_REPLY  # and a token for each byte that has come
        self._bytes = [0] * choices
        self._limits: dict[int, int] = {}
        self._first: Counts | None = None  # often the only one before the last that tells of the cache
        self._latest: Counts | None = None
        self._totals: deque[Counts] = deque(maxlen=choices)
        self._running = 0  # the last such count
        self._only_rises = True
        self._ends = 0
        # So far, a total has stood alone after each choice's end, and nowhere else.
        self._one_for_each_end = True

    def add(self, choice: int, text: str, usage: Counts | None, *, is_last: bool) -> None:
        """Counts an event of one choice."""
        self._ends += is_last
        self._slack += len(text.encode())
        usage = usage and self._possible(usage)
        if usage and not self._first and usage.prompt:
            self._first = usage
        if usage and (self._running or not is_last) and (count := usage.so_far):
            self._only_rises &= count > self._running or (count == self._running and not text)
            self._latest, self.has_total = usage, False
            self.produced[choice] = self._running = count
        elif text:
            self._bytes[choice] += len(text.encode())
            by_size = self._bytes[choice] // _BYTES_PER_LONG_TOKEN
            self.produced[choice], self.has_total = max(self.produced[choice] + 1, by_size), False

    def add_total(self, usage: Counts, *, stands_alone: bool) -> None:
        usage = self._possible(usage)
        if not (usage.prompt or usage.output):
            return  # some servers fill it with zeros or nulls until they know
        self._latest, self._first = usage, self._first or usage
        if stands_alone or not self._running:
            self._one_for_each_end &= stands_alone and self._ends == len(self._totals) + 1
            self._totals.append(usage)
            self.has_total = True

    def cut(self, choice: int, tokens: int) -> None:
        """Ends a choice at `tokens`. Whatever the upstream makes past that is not charged."""
        self._limits[choice] = tokens

    def delivered(self, choice: int) -> int:
        return min(self.produced[choice], self._limits.get(choice, LARGEST_COUNT))

    @property
    def reasoning_tokens(self) -> int:
        return sum(total.reasoning for total in self._whole_totals())

    def usage(self, *, aborted: bool) -> BackendUsage:
        totals = self._whole_totals() if self.has_total and not (aborted and len(self.produced) > 1) else []
        reported = sum(total.output for total in totals) or (self._by_running_usage() if self._running else 0)
        excess = sum(self.produced[choice] - self.delivered(choice) for choice in self._limits)
        output = max((reported or sum(self.produced)) - excess, 0)
        if aborted and not output:
            return BackendUsage(aborted=True)  # it may never have left the upstream's queue
        first, latest = self._first or _NO_USAGE, self._latest or _NO_USAGE
        prompt = (told := latest.prompt or first.prompt) or self._rendered.likely_tokens
        # A further choice finds the prompt that the first has just computed.
        cached = min(
            prompt, min(one.cached for one in totals) if len(totals) > 1 else latest.cached or first.cached
        )
        return BackendUsage(prompt - cached, cached, output, aborted, not (told and (reported or not output)))

    def _possible(self, usage: Counts) -> Counts:
        """The report, less an impossible output. Some servers' reasoning is not bound by `max_tokens`."""
        if max(usage.shown - self._most_output, usage.output - self._most_with_reasoning) <= self._slack:
            return usage
        self.impossible_output = usage.output
        return Counts(usage.prompt, usage.cached)

    def _whole_totals(self) -> list[Counts]:
        """The last total, or one for each choice if their places or their sum say so."""
        totals = list(self._totals)
        if len(totals) < max(len(self.produced), 2):
            return totals[-1:]
        seen = sum(self.produced) + self.stopped_choices
        is_by_choice = abs(sum(one.output for one in totals) - seen) < abs(totals[-1].output - seen)
        return totals if is_by_choice or self._one_for_each_end else totals[-1:]

    def _by_running_usage(self) -> int:
        """Counts that rise from one choice to the next, and never fall, are of all choices together."""
        if self._only_rises and self._latest and self._running == max(self.produced):
            return max(self._latest.output, self._running)
        return sum(self.produced)
