from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from saltgate.billing.content.batches.schemas import (
    BatchLine,
    BatchProblem,
    LineResult,
    StoredBatch,
    StoredFile,
)
from saltgate.billing.metering.schemas import TenantRecord
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.fields import Body
from saltgate.gateway.dialects.openai.responses.call import Metadata
from saltgate.gateway.dialects.shared import json_line
from saltgate.gateway.errors import ApiError
from saltgate.gateway.http.errors import error_body

_MONTH_SECONDS = 30 * 86_400
_TIMED = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")


class Expiry(Struct, frozen=True):
    seconds: Annotated[int, Meta(ge=3600, le=_MONTH_SECONDS)] = _MONTH_SECONDS
    anchor: Literal["created_at"] = "created_at"


class NewBatch(Body, frozen=True, kw_only=True):
    input_file_id: str
    endpoint: Literal[
        "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank"
    ]
    completion_window: Literal["24h"] = "24h"
    metadata: Metadata = field(default_factory=dict)
    output_expires_after: Expiry = Expiry()


def file_object(file: StoredFile) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": _seconds(file.created_at),
        "expires_at": _seconds(file.expires_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def batch_object(batch: StoredBatch, currency: str) -> Json:
    totals, tokens = batch.totals, batch.totals.tokens
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "input_file_id": batch.input_file_id,
        "completion_window": "24h",
        "status": batch.status,
        "errors": {"object": "list", "data": batch.problems} if batch.problems else None,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        "created_at": _seconds(batch.created_at),
        "expires_at": _seconds(batch.expires_at),
        **{f"{status}_at": None for status in _TIMED},
        **{f"{status}_at": _seconds(moment) for status, moment in batch.times.items()},
        "request_counts": {"total": totals.lines, "completed": totals.completed, "failed": totals.failed},
        "metadata": batch.labels or None,
        "usage": {
            "input_tokens": tokens.prompt,
            "input_tokens_details": {"cached_tokens": tokens.cache_read},
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
            "total_tokens": tokens.count,
        },
        "saltgate": {"cost": str(totals.cost), "currency": currency},
    }


def list_object(items: Sequence[Json], *, has_more: bool) -> Json:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more}


def answered(
    batch_id: str, line: BatchLine, body: bytes, record: TenantRecord, reasoning_tokens: int
) -> LineResult:
    response = {"status_code": 200, "request_id": record.id, "body": msgspec.Raw(body)}
    text = _text(batch_id, line, response, None)
    return LineResult(line.number, text, False, record.tokens, reasoning_tokens, record.cost)


def refused(batch_id: str, line: BatchLine, error: ApiError) -> LineResult:
    response = {"status_code": error.status, "request_id": error.request_id, "body": error_body(error)}
    return LineResult(line.number, _text(batch_id, line, response, None), failed=True)


def not_run(batch: StoredBatch, line: BatchLine) -> LineResult:
    word = "cancelled" if batch.status == "cancelling" else "expired"
    ended = BatchProblem(f"batch_{word}", f"The batch was {word} before this line ended.")
    cause = batch.problems[0] if batch.problems else ended
    error = {"code": cause.code, "message": f"{cause.message} It costs nothing."}
    return LineResult(line.number, _text(batch.id, line, None, error), failed=True, was_run=False)


def _text(batch_id: str, line: BatchLine, response: Json | None, error: Json | None) -> bytes:
    line_id = f"batch_req_{batch_id.partition('_')[2]}_{line.number}"
    return json_line({"id": line_id, "custom_id": line.custom_id, "response": response, "error": error})


def _seconds(moment: datetime) -> int:
    return int(moment.timestamp())
