"""An upstream's errors: what the tenant is told of one, and what the operator's log may have."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, Self

import msgspec

from saltgate.billing.core.clock import system_clock
from saltgate.gateway.backends.upstream.wire import UpstreamError
from saltgate.gateway.errors import ApiError, invalid, model_failed

_LONGEST_MESSAGE = 1000
_LONGEST_LOGGED = 300
_LONGEST_WAIT_SECONDS = 3600
# The words that the log may have even if the prompt has them too, since errors are made of them.
_PLAIN_WORDS = frozenset(
    """
    a allocate an and at be been by cache cannot connection context could cuda device error exceeded failed
    for from full gpu has in input internal invalid is it memory model no not of on or out please request
    server size the this time timeout to token tokens too was with
    """.split()  # noqa: SIM905
)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)")
_QUOTED_REPLY = re.compile(r"(?<=\d:).*", re.DOTALL)  # llama.cpp's follows its position
_QUOTED_IMAGE = re.compile(r"(?<=base64,)[\w+/=.\\]+")
_ABOUT_AN_IMAGE = re.compile("image|multi-?modal|vision", re.IGNORECASE)
_PAST_THE_CONTEXT = re.compile(
    r"context.(length|window)|(available|max|exceed).context.size|maximum (model|prompt|allowed) length"
    r"|max_model_len|(prompt|input) (is )?too long|too many input tokens|reduce the length|model token limit"
    r"|input tokens exceed|maximum number of tokens allowed|`inputs`.* tokens",
    re.IGNORECASE,
)
_STATUS_BY_WORD = {
    "invalid_request_error": 400,
    "BadRequestError": 400,
    "context_length_exceeded": 400,
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
    "overloaded_error": 503,
}


class RefusalError(UpstreamError):
    """An error that the upstream sent, with its own `words`. Those may quote the prompt."""

    def __init__(self, status: int, error: Any, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(
            f"it answered with status {status}" + ("; check its url and model" if status == 404 else "")
        )
        self.status = status
        self.words = _QUOTED_IMAGE.sub("…", _message_in(error)[:_LONGEST_MESSAGE])
        self._names = (
            [str(error.get(name))[:100] for name in ("code", "type", "param")]
            if isinstance(error, dict)
            else []
        )
        self._retry = _retry_after(headers or {})

    @classmethod
    def of_answer(cls, status: int, body: bytes, headers: Mapping[str, str]) -> Self:
        try:
            document = msgspec.json.decode(body)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            return cls(status, body[:_LONGEST_MESSAGE].decode(errors="replace"), headers)
        match document:
            case {"error": dict(error)} | [{"error": dict(error)}]:
                return cls(status, error, headers)
        return cls(status, document, headers)

    @classmethod
    def of_event(cls, error: Any) -> Self:
        """An error inside a stream, which has its status as its code, or only a word for it."""
        names = (
            [str(error.get(name)) for name in ("code", "status", "type")] if isinstance(error, dict) else []
        )
        statuses = (
            int(name) if re.fullmatch("[45][0-9][0-9]", name) else _STATUS_BY_WORD.get(name) for name in names
        )
        return cls(next(filter(None, statuses), 500), error)

    @property
    def is_past_the_context(self) -> bool:
        return self.status in (400, 413, 422) and self.mentions(_PAST_THE_CONTEXT)

    @property
    def may_be_for_an_image(self) -> bool:
        """Servers say that in many ways. llama.cpp and Ollama answer 500, and OpenRouter 404."""
        if self.status in (404, 500, 501):
            return self.mentions(_ABOUT_AN_IMAGE)
        return self.status in (400, 413, 415, 422) and not self.is_past_the_context

    def mentions(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, [self.words, *self._names]))

    def for_the_tenant(self, *, had_images: bool = False) -> ApiError | None:
        """The error to pass on, or `None` if it is the operator's concern, as a spent quota is."""
        message = f"The model refused the request: {self.words or 'it gave no reason.'}"
        if self.is_past_the_context:
            return ApiError(400, "context_length_exceeded", message)
        if self.status in (400, 413, 422) or (had_images and self.may_be_for_an_image):
            return invalid(None, message)
        if self.status == 429 and "insufficient_quota" not in self._names:
            message = "The model's server is at its rate limit. This request costs nothing."
            return ApiError(429, "rate_limit_exceeded", message, headers={"retry-after": "2"} | self._retry)
        if self.status in (503, 529):
            error = model_failed("The model is overloaded.")
            error.headers |= self._retry
            return error
        return None

    def for_the_log(self, secrets: Iterable[str]) -> str:
        """Its words, less each that is also in one of the `secrets`."""
        text, secret = _ESCAPE.sub(" ", self.words[:_LONGEST_LOGGED]), "\0".join(secrets)
        text = _QUOTED_REPLY.sub("", text) if "at pos " in text else text
        shown = {
            word
            for word in set(re.findall(r"\w+", text))
            if word.lower() in _PLAIN_WORDS or word not in secret
        }
        return re.sub(
            r"…(\W*…)+", "…", re.sub(r"\w+", lambda word: word[0] if word[0] in shown else "…", text)
        )


def _message_in(error: Any) -> str:
    match error:
        case str(message) | {"message": str(message)} | {"error": str(message)} | {"detail": str(message)}:
            return message
        case {"detail": detail} | {"message": detail} if detail:  # a framework's list of problems
            return msgspec.json.encode(detail).decode()
    return ""


def _retry_after(headers: Mapping[str, str]) -> dict[str, str]:
    """The header in whole seconds, from a number of seconds or milliseconds, or from a date."""
    given, in_ms = headers.get("retry-after", ""), headers.get("retry-after-ms")
    with suppress(ValueError, OverflowError):
        if in_ms or given[:1].isdigit():
            seconds = float(in_ms) / 1000 if in_ms else float(given)
        else:
            seconds = (parsedate_to_datetime(given).astimezone(UTC) - system_clock()).total_seconds()
        return {"retry-after": str(min(max(math.ceil(seconds), 1), _LONGEST_WAIT_SECONDS))}
    return {}
