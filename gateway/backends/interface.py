"""What the request path needs from whatever makes tokens: an engine, a pool of them, or an upstream."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, cast

from msgspec import Struct, field

from saltgate.billing.metering.schemas import Speculation
from saltgate.billing.prices.tiers import Tier
from saltgate.engine.core.preparation import Preparation
from saltgate.engine.grammar.source import Grammar
from saltgate.engine.ignored import Ignored
from saltgate.engine.messages import ModelInfo, ModelKind, Occupancy, Retention, SchedulingParams
from saltgate.engine.sampling_params import SamplingParams
from saltgate.engine.text.chat import Json
from saltgate.engine.text.chat_images import NO_IMAGES, PromptImages
from saltgate.engine.text.reader import ReplyReader
from saltgate.engine.text.segments import Memory
from saltgate.gateway.backends.capabilities import Capabilities
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.output import Output
from saltgate.gateway.encoding import EncoderInputs, Encoding, Input
from saltgate.gateway.errors import ApiError
from saltgate.gateway.omissions import Omissions
from saltgate.gateway.prompts import Conversation, Prompt

SAMPLE_TEXT = "Salt is left behind when the sea dries."

_NO_PREPARATION = Preparation()


class Rendered(Struct, frozen=True):
    """A prompt as its backend wants it, or all of the inputs for an encoder.

    It has exactly `tokens` tokens, unless there is an `estimate`: then that is the likely count, and `tokens`
    the most. The reply is to keep to the first of `grammars` that can be compiled.
    """

    prompt: Prompt | Sequence[int] | EncoderInputs
    tokens: int
    estimate: int | None = None
    marker_offsets: Sequence[int] = ()
    grammars: Sequence[Grammar] = ()
    new_reader: Callable[[], ReplyReader] | None = None
    opens_turn: bool = False  # the reply is a text of its own, and does not go on from the prompt's
    ignored: Sequence[Ignored] = ()
    preparation: Preparation = _NO_PREPARATION
    images: PromptImages = NO_IMAGES

    @property
    def likely_tokens(self) -> int:
        return self.tokens if self.estimate is None else self.estimate

    @property
    def token_ids(self) -> Sequence[int]:
        """The prompt, if its backend renders to token ids."""
        return cast(Sequence[int], self.prompt)

    @property
    def inputs(self) -> EncoderInputs:
        """The inputs, if an `Encoder` rendered them."""
        return cast(EncoderInputs, self.prompt)


class Job(Struct, frozen=True, kw_only=True):
    """One prompt of a request, with all that a backend needs to execute it. Prompts are numbered from 0.

    `affordable_tokens` bounds each choice, for a backend that cannot keep to allowances exactly. If the job
    `fits_context`, its `max_tokens` is not to be refused for want of room. `passed_fields` are the caller's
    own for an upstream, and a backend adds to `omissions` whatever it leaves out.
    """

    request_id: str
    number: int = 0
    rendered: Rendered
    sampling: SamplingParams
    salt: bytes
    control: JobControl
    affordable_tokens: int | None = None
    trace_headers: dict[str, str] = {}
    grammar: str | None = None
    retention: Retention | None = None
    scheduling: SchedulingParams = SchedulingParams()
    tier: Tier = "default"
    fits_context: bool = False
    passed_fields: Json = {}
    omissions: Omissions = field(default_factory=Omissions)

    @property
    def id(self) -> str:
        return f"{self.request_id}/{self.number}"

    @property
    def first_choice(self) -> int:
        """Choices are numbered on from one prompt of a request to the next."""
        return self.number * self.sampling.n


class JobStarted(NamedTuple):
    """The model has taken the job. `reused_tokens` of the prompt were cached, if the model says so yet.

    It began on the prompt `computed_seconds` ago. An upstream does not tell when.
    """

    reused_tokens: int | None
    upstream_id: str | None = None
    computed_seconds: float | None = None


class JobOutput(Struct, frozen=True, gc=False):
    """More of one choice, which now has `tokens_so_far`."""

    output: Output
    tokens_so_far: int


class BackendUsage(Struct, frozen=True):
    """What a backend did for a job. Leases may have it billed otherwise: see `BilledPrompt`."""

    computed_tokens: int = 0
    reused_tokens: int = 0
    output_tokens: int = 0
    aborted: bool = False
    estimated: bool = False
    speculation: Speculation = Speculation()


JobEvent = JobStarted | JobOutput | BackendUsage
Emit = Callable[[JobEvent], None]
"""Takes a job's next event. It never waits, so a backend may call it straight from its connection."""


class MemberError(ApiError):
    """An upstream's failure or refusal. Only the operator is told its `cause`, which quotes no prompt."""

    def __init__(self, told: ApiError, cause: str, upstream_id: str | None = None) -> None:
        super().__init__(told.status, told.code, str(told), param=told.param, headers=told.headers)
        self.cause = cause
        self.upstream_id = upstream_id


class CacheRetention(Protocol):
    """A backend's side of leases: it keeps the blocks that a job's `retention` names."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def occupancy(self) -> Occupancy: ...

    def purge(self, epochs: Mapping[str, int]) -> None:
        """Drops each tenant's blocks from before its epoch, now or when the engine is next reached."""


class Encoder(Protocol):
    """A backend's side of embedding and reranking. A request is one job, however many inputs it has."""

    @property
    def sample(self) -> bytes:
        """Its embedding of `SAMPLE_TEXT`, by which its weights are told from others. Empty if it has none."""

    @property
    def dimensions(self) -> int | None:
        """Of its embeddings, if it makes any and that is known."""

    async def render_inputs(self, inputs: Sequence[Input], encoding: Encoding) -> Rendered:
        """Raises `ApiError` or `InvalidRequestError` for what the model is known to refuse."""


class Backend(Protocol):
    @property
    def kind(self) -> ModelKind | None:
        """`None` until it is known."""

    @property
    def encoder(self) -> Encoder | None:
        """A backend that can only generate has none."""

    @property
    def retention(self) -> CacheRetention | None:
        """A backend that has one sells leases, and renders prompts to token ids."""

    @property
    def is_ready(self) -> bool: ...

    @property
    def is_starting(self) -> bool:
        """Whether it is too new for anyone to know if it is ready."""

    @property
    def problem(self) -> str:
        """Why it is not ready, for the operator."""

    @property
    def max_model_len(self) -> int | None: ...

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def description(self) -> str:
        """What the model runs on, for people."""

    @property
    def passed_fields(self) -> Collection[str]:
        """The fields that Saltgate lacks and that the model takes."""

    @property
    def takes_jobs(self) -> bool:
        """False if a job would certainly fail."""

    async def responds(self) -> bool:
        """Asks whether it is there, to tell one that hangs from one that is busy."""

    async def answers(self) -> bool:
        """Whether it soon answers the smallest request of its kind."""

    async def render(self, prompts: list[Prompt], sampling: SamplingParams, memory: Memory) -> list[Rendered]:
        """Raises `InvalidRequestError` for what the model is known to refuse. `memory` is their salt's."""

    async def count_tokens(self, prompt: Conversation, memory: Memory) -> int:
        """Counts even a prompt that is too long to be served."""

    async def cached_tokens(self, rendered: Rendered, salt: bytes) -> int:
        """How much of the prompt is known to be in the cache now."""

    async def execute(self, job: Job, emit: Emit) -> None:
        """Emits `JobStarted`, then outputs, and last the usage, even after an abort.

        Raises `ApiError` if the job is refused or fails. Before any event, raises `NoRoomError` if the new
        blocks of its `retention` do not fit.
        """

    async def run(self) -> None:
        """Stays in touch with the model. Cancelling this fails every job."""
