"""What the request path needs from whatever makes tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, cast

from billing.caching.breakpoints import MAX_MARKERS
from billing.caching.schemas import CachePosting, CacheReport
from billing.metering.schemas import Speculation
from billing.prices.tiers import Tier
from billing.tokens import Tokens
from engine.grammar.source import Grammar
from engine.messages import Allowance, ModelInfo, Occupancy, Retention, Standing
from engine.sampling.params import SamplingParams
from engine.text.chat import Chat
from engine.text.places import Place, ToolPlace
from engine.text.reader import ReplyReader
from gateway.backends.output import Output
from gateway.errors import ApiError, invalid


@dataclass(frozen=True)
class CacheMarker:
    """Without a `place`, it names the implicit breakpoint's TTL. `param` is the field that it came from."""

    place: Place | ToolPlace | None
    ttl: str
    param: str


@dataclass(frozen=True)
class Conversation(Chat):
    markers: Sequence[CacheMarker] = ()

    def __post_init__(self) -> None:
        if (count := len(self.markers)) > MAX_MARKERS:
            message = f"A request may mark {MAX_MARKERS} cache breakpoints, and this one marks {count}."
            raise invalid(self.markers[MAX_MARKERS].param, message)


Prompt = Conversation | str | list[int]


@dataclass(frozen=True, slots=True)
class Rendered:
    """A prompt as its backend wants it. It has `tokens` tokens if `is_exact`, and otherwise no more.

    The reply is to keep to the first of `grammars` that can be compiled.
    """

    prompt: Prompt
    tokens: int
    is_exact: bool = True
    marker_offsets: Sequence[int] = ()
    grammars: Sequence[Grammar] = ()
    new_reader: Callable[[], ReplyReader] | None = None

    @property
    def token_ids(self) -> list[int]:
        """Only from a backend that renders to those."""
        return cast(list[int], self.prompt)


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
    grammar: str | None = None
    retention: Retention | None = None
    standing: Standing = field(default_factory=Standing)
    tier: Tier = "default"


@dataclass(frozen=True, slots=True)
class Work:
    """What was done for a job that ran or was aborted."""

    tokens: Tokens
    aborted: bool
    estimated: bool = False
    speculation: Speculation = field(default_factory=Speculation)
    cache_report: CacheReport | None = None
    cache_posting: CachePosting | None = None


class Listener(Protocol):
    def started(self, prompt: Tokens | None) -> None:
        """The model has taken the job. `None` if it does not say yet how much of the prompt was cached."""

    def produced(self, output: Output, tokens_so_far: int) -> None:
        """`tokens_so_far` is of the output's choice."""

    def ended(self, ending: Work | ApiError) -> None:
        """Always called, once and last."""


class Generation(Protocol):
    """Both do nothing once the job has ended."""

    def allow(self, allowance: Allowance) -> None: ...
    def abort(self) -> None: ...


class Keeper(Protocol):
    """A backend's side of leases: it keeps the blocks that a job's `retention` names."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def occupancy(self) -> Occupancy: ...

    def purge(self, epochs: Mapping[str, int]) -> None:
        """It is carried out now, or as soon as it can be."""


class Backend(Protocol):
    @property
    def keeper(self) -> Keeper | None:
        """With one, leases are sold, and prompts are rendered to token ids."""

    @property
    def is_ready(self) -> bool: ...

    @property
    def max_model_len(self) -> int | None: ...

    def check_available(self) -> None:
        """Raise `ApiError` if a job would certainly fail."""

    async def render(self, prompts: list[Prompt], sampling: SamplingParams) -> list[Rendered]:
        """Raises `InvalidRequestError` for what the model is known to refuse."""

    async def count_tokens(self, prompt: Conversation) -> int:
        """Also for a prompt that is too long to be served."""

    async def cached_tokens(self, rendered: Rendered, salt: bytes) -> int | None:
        """How much of the prompt would be read from the cache now, or `None` if there is no telling."""

    def generate(self, job: Job, listener: Listener) -> Generation: ...

    async def run(self) -> None:
        """Stay in touch with the model. Cancelling this fails every job."""
