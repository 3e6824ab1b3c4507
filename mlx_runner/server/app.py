"""The routes."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import mlx_runner
from mlx_runner.server.ollama import generating, listing
from mlx_runner.server.openai import routes as openai
from mlx_runner.server.service import Service
from mlx_runner.server.wire import Failure, error_response

ROUTES = [
    Route("/", listing.greeting),
    Route("/api/version", listing.version),
    Route("/api/tags", listing.tags),
    Route("/api/ps", listing.ps),
    Route("/api/show", listing.show, methods=["POST"]),
    Route("/api/pull", listing.pull, methods=["POST"]),
    Route("/api/generate", generating.generate, methods=["POST"]),
    Route("/api/chat", generating.chat, methods=["POST"]),
    Route("/v1/models", openai.models),
    Route("/v1/models/{name:path}", openai.model),
    Route("/v1/chat/completions", openai.chat, methods=["POST"]),
    Route("/v1/completions", openai.complete, methods=["POST"]),
]


def make_app(service: Service) -> Starlette:
    handled = (Failure, HTTPException, mlx_runner.Error)
    app = Starlette(routes=ROUTES, exception_handlers=dict.fromkeys(handled, _on_error))
    app.state.service = service
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    response = error_response(request.scope["path"], Failure.of(error))
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response
