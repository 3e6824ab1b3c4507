"""How each protocol frames its events, and says that something went wrong."""

import json
import logging
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

import mlx_runner
from mlx_runner.results import GrammarFailure

log = logging.getLogger("mlx_runner")

Json = dict[str, Any]


@dataclass
class Failure(Exception):
    status: int
    message: str
    code: str | None = None  # OpenAI's word for it, where clients look for one.
    extra: Json = field(default_factory=dict)

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        match error:
            case Failure():
                return error
            case HTTPException():
                return cls(error.status_code, error.detail)
            case mlx_runner.ContextError():
                return cls(400, str(error), "context_length_exceeded")
            case mlx_runner.RequestError():
                return cls(400, str(error))
            case mlx_runner.GenerationError(reply=reply):
                is_the_schema = any(isinstance(each, GrammarFailure) for each in reply.incidents)
                return cls(400 if is_the_schema else 500, str(error), extra=own_field(reply))
            case mlx_runner.Error():
                return cls(500, str(error))
        log.error("A request failed: %r", error, exc_info=error)
        return cls(500, "The server failed. Its log says why.")


class OllamaWire:
    media_type = "application/x-ndjson"
    farewell = b""

    def frame(self, event: Json) -> bytes:
        return encode(event) + b"\n"

    def error(self, failure: Failure) -> Json:
        return {"error": failure.message} | failure.extra


class OpenAIWire:
    media_type = "text/event-stream"
    farewell = b"data: [DONE]\n\n"

    def frame(self, event: Json) -> bytes:
        return b"data: " + encode(event) + b"\n\n"

    def error(self, failure: Failure) -> Json:
        kind = "invalid_request_error" if failure.status < 500 else "server_error"
        error = {"message": failure.message, "type": kind, "param": None, "code": failure.code}
        return {"error": error} | failure.extra


def wire_for(path: str) -> OllamaWire | OpenAIWire:
    return OpenAIWire() if path.startswith("/v1/") else OllamaWire()


def encode(content: Json) -> bytes:
    """As ASCII, since some clients split lines at Unicode's line separators too."""
    return json.dumps(content, separators=(",", ":")).encode()


def json_response(content: Json, status: int = 200) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return Response(encode(content), status, headers, "application/json; charset=utf-8")


def error_response(path: str, failure: Failure) -> Response:
    return json_response(wire_for(path).error(failure), failure.status)


def own_field(reply: mlx_runner.Reply) -> Json:
    """What neither protocol has a place for."""
    incidents = [vars(incident) for incident in reply.incidents]
    return {"mlx_runner": {"finish_reason": reply.finish_reason, "incidents": incidents}}
