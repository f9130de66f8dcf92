"""Errors in the shape that OpenAI's clients parse."""

from typing import Any


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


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
