import asyncio
from typing import Self

from saltgate.engine.messages import Allowance
from saltgate.gateway.backends.interface import JobOutput
from saltgate.gateway.inference.funding import STEP, Funding
from saltgate.gateway.inference.reply import Reply

STALLED_READER_SECONDS = 300


class Pacer:
    """Lets a reply go on a step at a time, for as long as its client reads and its tenant can pay.

    So a slow reader has at most a step and a half of each choice buffered, and keeps nobody waiting.
    """

    def __init__(self, funding: Funding, reply: Reply) -> None:
        self.longest = 0  # tokens in any one choice
        self._funding = funding
        self._reply = reply
        self._control = reply.control
        self._extend_at = _when_to_extend(self._control.allowance.tokens, 0)
        self._produced = [0] * reply.choice_count
        self._open_choices = reply.choice_count
        self._ended_tokens = 0
        self._extending: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._extending:
            self._extending.cancel()

    def note(self, event: JobOutput) -> int:
        """Returns how many tokens the output adds."""
        output, tokens_so_far = event.output, event.tokens_so_far
        added = tokens_so_far - self._produced[output.choice]
        self._produced[output.choice] = tokens_so_far
        if tokens_so_far > self.longest:
            self.longest = tokens_so_far
        if output.finish_reason:
            self._open_choices -= 1
            self._ended_tokens += tokens_so_far
        if self.longest >= self._extend_at and not self._extending and self._is_due():
            self._extending = asyncio.create_task(self._extend())
        return added

    def _is_due(self) -> bool:
        return (
            self.longest >= self._extend_at and self._open_choices > 0 and not self._control.allowance.final
        )

    async def _extend(self) -> None:
        while self._is_due():
            try:
                async with asyncio.timeout(STALLED_READER_SECONDS):
                    await self._reply.wait_until_caught_up()
            except TimeoutError:
                self._reply.cancel()
                return
            self._funding.hold.count_output(sum(self._produced))
            before = self._control.allowance.tokens
            is_last_chance = self.longest >= before - 1
            tokens = await self._funding.extend(before, self._ended_tokens, self._open_choices)
            if tokens > before or is_last_chance:
                self._control.allow(Allowance(tokens, final=tokens in (before, self._funding.max_tokens)))
            self._extend_at = _when_to_extend(tokens, before)
        self._extending = None


def _when_to_extend(tokens: int, before: int) -> int:
    """The count of tokens at which to ask for more.

    It is early, so that the model need not wait. If money was short it is the last moment: more may be freed.
    """
    return tokens - (STEP // 2 if tokens == before + STEP else 1)
