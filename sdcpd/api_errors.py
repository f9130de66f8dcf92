"""The errors that tell an API's client why its request was not answered."""

from typing import Any

from sdcpd.errors import TransientError, UserError


class ApiError(Exception):
    """A refusal or a failure, for the client to read. Each API's adapter gives it that API's shape.

    `param` is the field at fault, and `code` a word by which programs recognise the error.
    """

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    @property
    def summary(self) -> str:
        """One line for the log. A message about a field may quote it, so that one is left out."""
        if self.param and not self.code:
            return f"`{self.param}` is not valid."
        return repr(str(self)[:300])[1:-1]

    def body(self) -> dict[str, Any]:
        """Returns the error in OpenAI's shape, which is also used outside the APIs' routes."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        if self.status == 429:
            kind = "rate_limit_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def status_of(error: UserError) -> int:
    """Gives a 503, after which clients try again, only for a fault that may pass."""
    return 503 if isinstance(error, TransientError) else 422


def unsupported(what: str, param: str | None) -> ApiError:
    return ApiError(f"{what} is not supported.", param, code="unsupported_parameter")


def internal_error() -> ApiError:
    return ApiError("Internal error. See the server's log.", status=500)


def context_overflow(context: int, length: int, param: str) -> ApiError:
    # Clients recognise an overflow by these very phrases, so no other error may use them.
    relation = ">" if length > context else "leave no room for an answer, given the"
    return ApiError(
        f"This model's maximum context length is {context} tokens, but the prompt is too long: "
        f"{length} tokens {relation} {context} maximum. Please reduce the length of the {param}.",
        param,
        code="context_length_exceeded",
    )
