"""How much an engine's queue holds."""

from saltgate.engine.messages import Encode, Generate
from saltgate.engine.scheduler.fair_limit import FairLimit

_REQUESTS = 4096
_TOKENS = 1 << 25  # of prompts, a copy for each choice, and of bad words: about a gigabyte as Python's lists
_TOKENS_A_LIST = 3  # that take as much memory as an empty list


class QueueLimits:
    """Bounds the requests that an engine has, so that no owner can take all the room."""

    def __init__(self) -> None:
        self._requests, self._tokens = FairLimit(_REQUESTS), FairLimit(_TOKENS)
        self._entered: dict[str, tuple[str, int]] = {}

    def enter(self, request: Generate | Encode) -> bool:
        """Counts a request against its owner's share. Returns whether there was room."""
        owner = request.scheduling.owner
        tokens = min(_tokens(request), _TOKENS // 2)  # or it might never fit
        if has_room := self._requests.has_room(owner, 1) and self._tokens.has_room(owner, tokens):
            self._entered[request.request_id] = owner, tokens
            self._requests.take(owner, 1)
            self._tokens.take(owner, tokens)
        return has_room

    def leave(self, request_id: str) -> None:
        """Gives back a request's room, if it had any."""
        if request_id in self._entered:
            owner, tokens = self._entered.pop(request_id)
            self._requests.give_back(owner, 1)
            self._tokens.give_back(owner, tokens)


def _tokens(request: Generate | Encode) -> int:
    if isinstance(request, Encode):
        return sum(map(len, request.inputs)) + _TOKENS_A_LIST * len(request.inputs)
    return len(request.prompt) * request.sampling.n + 2 * sum(map(len, request.bad_words))
