from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from saltgate.billing.core.amounts import Amount
from saltgate.billing.prices.tokens import Tokens

Purpose = Literal["batch", "batch_output"]
BatchStatus = Literal[
    "validating", "failed", "in_progress", "finalizing", "completed", "expired", "cancelling", "cancelled"
]


class StoredFile(Struct, frozen=True):
    """An upload, which has no size until it is whole, or a view of a batch's failed or other results."""

    id: str
    tenant_id: str
    purpose: Purpose
    filename: str
    size: int | None
    created_at: datetime
    expires_at: datetime
    batch_id: str | None = None
    has_failures: bool = False


class BatchProblem(Struct, frozen=True):
    """A fault in an input file, or the reason why a batch ended early. `line` is as an editor counts them."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None


class BatchTotals(Struct, frozen=True):
    """What a batch's lines have come to. Those that were `not_run` are among the `failed`."""

    lines: int = 0
    completed: int = 0
    failed: int = 0
    not_run: int = 0
    tokens: Tokens = Tokens()
    reasoning_tokens: int = 0
    cost: Amount = field(default_factory=Amount)
    stored_bytes: int = 0  # of its input, which may be deleted while the lines remain, and of its results


class StoredBatch(Struct, frozen=True, kw_only=True):
    """A batch. `times` has when it reached each status. No line after `reached` was ever begun."""

    id: str
    tenant_id: str
    key_id: str
    endpoint: str
    input_file_id: str
    labels: dict[str, str]
    output_seconds: int
    status: BatchStatus = "validating"
    times: dict[BatchStatus, datetime] = {}
    problems: list[BatchProblem] = []
    totals: BatchTotals = BatchTotals()
    reached: int = 0
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: datetime
    expires_at: datetime


class BatchLine(Struct, frozen=True):
    number: int
    custom_id: str
    body: bytes


class LineResult(Struct, frozen=True):
    """The outcome of a line. `text` goes in the output file, or in the error file if it `failed`."""

    number: int
    text: bytes
    failed: bool
    tokens: Tokens = Tokens()
    reasoning_tokens: int = 0
    cost: Amount = field(default_factory=Amount)
    was_run: bool = True
