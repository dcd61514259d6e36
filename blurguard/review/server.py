"""The HTTP server. It listens on loopback, and serves only same-origin requests with its token."""

import mimetypes
import secrets
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, Response
from fastapi.staticfiles import StaticFiles

from blurguard.errors import BlurGuardError, describe_cause
from blurguard.review.routes import edits, files
from blurguard.review.routes.common import make_json_response
from blurguard.review.session import ReviewSession

HOST = "127.0.0.1"
STATIC_DIRECTORY = Path(__file__).with_name("static")
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # the URL contains the token
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # keeps images of hidden people out of the browser's disk cache
}
# The Windows registry may map these suffixes to text/plain, which browsers refuse to execute.
MEDIA_TYPES = {
    ".js": "text/javascript",
    ".css": "text/css",
    ".html": "text/html",
    ".svg": "image/svg+xml",
}


def create_app(session: ReviewSession, token: str, port: int) -> FastAPI:
    """Return the application that serves `session` under the path /`token`/ on `port`."""
    for suffix, media_type in MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.session = session
    for router in (files.router, edits.router):
        app.include_router(router, prefix=f"/{token}")
    app.mount(f"/{token}", StaticFiles(directory=STATIC_DIRECTORY, html=True))

    @app.middleware("http")
    async def check_access(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if _is_authorized(request, token, port):
            response = await call_next(request)
        else:
            response = PlainTextResponse("Open the link that `blurguard review` printed.", 403)
        response.headers.update(SECURITY_HEADERS)
        return response

    app.add_exception_handler(RequestValidationError, _handle_invalid_request)
    for error_type in (BlurGuardError, OSError):
        app.add_exception_handler(error_type, _handle_user_error)
    return app


def _is_authorized(request: Request, token: str, port: int) -> bool:
    """Check the Host header (against DNS rebinding), the Origin header and the path's token."""
    host = request.headers.get("host")
    expected_origin = f"http://{host}"
    request_token = "".join(request.scope["path"].split("/")[1:2])
    return (
        host in {f"{HOST}:{port}", f"localhost:{port}"}
        and request.headers.get("origin", expected_origin) == expected_origin
        and secrets.compare_digest(request_token.encode(), token.encode())
    )


def _handle_user_error(request: Request, error: Exception) -> Response:
    return make_json_response({"detail": describe_cause(error)}, 400)


def _handle_invalid_request(request: Request, error: Exception) -> Response:
    """Replaces FastAPI's handler, which echoes the input and so fails on NaN and infinity."""
    return make_json_response({"detail": "that request is not one that the page makes"}, 422)


class ReviewServer:
    """Binds `port` (0 for any free port) at once, so that `url` is valid before `serve`."""

    def __init__(self, session: ReviewSession, port: int = 0) -> None:
        self._socket = socket.create_server((HOST, port))
        token, port = secrets.token_urlsafe(24), self._socket.getsockname()[1]
        self.url = f"http://{HOST}:{port}/{token}/"
        config = uvicorn.Config(
            create_app(session, token, port), log_level="error", timeout_graceful_shutdown=1
        )
        self._server = uvicorn.Server(config)

    def serve(self) -> None:
        """Block until `stop` is called. Ctrl-C raises `KeyboardInterrupt`."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        """Make `serve` return. Any thread may call this."""
        self._server.should_exit = True
