"""JSON, server-sent events and errors, as they go over the wire."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import pydantic_core
from starlette.responses import Response

# Floats are written exactly. Text is escaped to ASCII, since some clients end a line at U+2028.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode

LAST_EVENT = "data: [DONE]\n\n"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

_ANTHROPIC_KINDS = {404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}


class ApiError(Exception):
    """It is written in the form that the clients of the request's `path` read."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(to_json(self._fields(path)), self.status, headers)

    def last_events(self, path: str) -> bytes:
        if path in (RESPONSES, MESSAGES):
            return named_event("error", message=str(self), **self._fields(path)).encode()
        return (event(to_json(self._fields(path))) + LAST_EVENT).encode()

    def _fields(self, path: str) -> dict[str, Any]:
        kind = HTTPStatus(self.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        if not path.startswith(MESSAGES):
            return {"error": error}
        kind = _ANTHROPIC_KINDS.get(
            self.status, "invalid_request_error" if self.status < 500 else "api_error"
        )
        return {"type": "error", "error": error | {"type": kind}}


def json_response(text: str | bytes, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(text, status, headers, media_type="application/json")


def event(text: str) -> str:
    return f"data: {text}\n\n"


def named_event(kind: str, /, **fields: Any) -> str:
    return f"event: {kind}\n" + event(to_json({"type": kind} | fields))


def read_object(body: bytes) -> dict[str, Any]:
    """The fields of a JSON body, less those that are null, which means unset."""
    try:
        # Unlike `json`, this refuses deep nesting, lone surrogates and NaN.
        data = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return {name: value for name, value in data.items() if value is not None}
