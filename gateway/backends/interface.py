"""What the request path needs from whatever makes tokens."""

from dataclasses import dataclass
from typing import Protocol

from billing.tokens import Tokens
from engine.messages import Allowance, Delta
from engine.sampling.params import SamplingParams
from engine.text.template import Message
from gateway.errors import ApiError


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]


Prompt = Conversation | str | list[int]


@dataclass(frozen=True, slots=True)
class Rendered:
    """A prompt as its backend wants it. It has `tokens` tokens if `is_exact`, and otherwise no more."""

    prompt: Prompt
    tokens: int
    is_exact: bool = True


@dataclass(frozen=True, slots=True)
class Job:
    """`affordable_tokens` is a bound on each choice, for a backend that cannot keep to allowances exactly."""

    id: str
    rendered: Rendered
    sampling: SamplingParams
    salt: bytes
    allowance: Allowance
    affordable_tokens: int | None
    trace_headers: dict[str, str]


@dataclass(frozen=True, slots=True)
class Work:
    """What was done for a job that ran or was aborted."""

    tokens: Tokens
    aborted: bool
    estimated: bool = False


class Listener(Protocol):
    def started(self, uncached_tokens: int | None) -> None:
        """The model has taken the job. `None` if it does not say yet how much of the prompt was cached."""

    def produced(self, delta: Delta, tokens_so_far: int) -> None:
        """`tokens_so_far` is of the delta's choice."""

    def ended(self, ending: Work | ApiError) -> None:
        """Always called, once and last."""


class Generation(Protocol):
    """Both do nothing once the job has ended."""

    def allow(self, allowance: Allowance) -> None: ...
    def abort(self) -> None: ...


class Backend(Protocol):
    @property
    def is_ready(self) -> bool: ...

    @property
    def max_model_len(self) -> int | None: ...

    def check_available(self) -> None:
        """Raise `ApiError` if a job would certainly fail."""

    async def render(self, prompts: list[Prompt], sampling: SamplingParams) -> list[Rendered]:
        """Raises `InvalidRequestError` for what the model is known to refuse."""

    async def cached_tokens(self, rendered: Rendered, salt: bytes) -> int | None:
        """How much of the prompt would be read from the cache now, or `None` if there is no telling."""

    def generate(self, job: Job, listener: Listener) -> Generation: ...

    async def run(self) -> None:
        """Stay in touch with the model. Cancelling this fails every job."""
