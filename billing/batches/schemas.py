from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from billing.amounts import Amount
from billing.tokens import Tokens

Purpose = Literal["batch", "batch_output"]
Status = Literal[
    "validating", "failed", "in_progress", "finalizing", "completed", "expired", "cancelling", "cancelled"
]


class File(Struct, frozen=True):
    """An upload has no size until it is whole. A result is a batch's lines that failed, or the rest."""

    id: str
    tenant_id: str
    purpose: Purpose
    filename: str
    size: int | None
    created_at: datetime
    expires_at: datetime
    batch_id: str | None = None
    has_failures: bool = False


class Problem(Struct, frozen=True):
    """With an input file. `line` is as an editor counts them."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Totals(Struct, frozen=True):
    """The lines that were `not_run` are among the `failed`."""

    lines: int = 0
    completed: int = 0
    failed: int = 0
    not_run: int = 0
    tokens: Tokens = Tokens()
    reasoning_tokens: int = 0
    cost: Amount = field(default_factory=Amount)


class Batch(Struct, frozen=True, kw_only=True):
    """`times` has when it reached each status. No line after `reached` was ever begun."""

    id: str
    tenant_id: str
    key_id: str
    endpoint: str
    input_file_id: str
    labels: dict[str, str]
    output_seconds: int
    status: Status = "validating"
    times: dict[Status, datetime] = {}
    problems: list[Problem] = []
    totals: Totals = Totals()
    reached: int = 0
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: datetime
    expires_at: datetime


class Line(Struct, frozen=True):
    number: int
    custom_id: str
    body: bytes


class Result(Struct, frozen=True):
    """`text` is its line in the output file, or if it `failed` in the error file."""

    number: int
    text: bytes
    failed: bool
    tokens: Tokens = Tokens()
    reasoning_tokens: int = 0
    cost: Amount = field(default_factory=Amount)
    was_run: bool = True
