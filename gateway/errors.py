from collections.abc import Mapping, Sequence

from saltgate.gateway.rates import RateStatus

DO_NOT_RETRY = {"x-should-retry": "false"}  # the SDKs obey this, whatever the status


class ApiError(Exception):
    """A refusal or failure to tell the client about. `param` names the field at fault."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = dict(headers or {})
        self.request_id: str | None = None  # if it left a record
        self.is_early = False  # whether it left a record although the model had not begun it
        self.rates: Sequence[RateStatus] = ()


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, "invalid_value", message, param=param)


def conflicting(param: str, other: str) -> ApiError:
    return invalid(param, f"'{param}' cannot go with '{other}'; keep one.")


def missing_parameter(param: str | None) -> ApiError:
    return ApiError(400, "missing_required_parameter", f"'{param}' is required.", param=param)


def unsupported(param: str, what: str | None = None) -> ApiError:
    message = f"{what or repr(param)} is not supported, and ignoring it would change the result."
    return ApiError(400, "unsupported_parameter", message, param=param)


def unauthorized(message: str) -> ApiError:
    return ApiError(401, "invalid_api_key", message)


def database_unavailable() -> ApiError:
    return ApiError(503, "database_unavailable", "The database is out of reach; try again shortly.")


def internal_error() -> ApiError:
    return ApiError(500, "internal_error", "Something went wrong on our side.")


def model_failed(cause: str) -> ApiError:
    return ApiError(503, "model_unavailable", f"{cause} This request costs nothing.")
