"""Keeps Gradio's server to what the page needs.

Left alone, it also fetches any web address that a request names as a file, stores recordings and links, and answers
under any host name, which lets a website that the user has open reach it.
"""

import json
import re
from pathlib import Path
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from . import limits

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
FILE_ROUTE = "/gradio_api/file="
READ_ROUTES = re.compile(
    r"/(|config|theme\.css|favicon\.ico|(assets|static|svelte)/.*)"
    r"|/gradio_api/(startup-events|app_id|info|upload_progress|queue/data|heartbeat/[^/]+)"
)
EVENT_ROUTES = ("/gradio_api/queue/join", "/gradio_api/cancel")
UPLOAD_ROUTES = ("/gradio_api/upload", "/gradio_api/component_server", "/gradio_api/component_server/")
MOST_BODY_BYTES = (limits.MOST_UPLOAD_MEGABYTES + 1) * 2**20


class Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.response = PlainTextResponse(reason, status)


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BODY_BYTES:
            raise Refusal(413, f"The limit is {limits.MOST_UPLOAD_MEGABYTES} MB.")
    return bytes(body)


def replaying(body: bytes, receive: Receive) -> Receive:
    """For the app, which is to read the same body."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


class Guard:
    """ASGI middleware. Files are those under `folder`; with `local_only`, requests come from this machine's pages."""

    def __init__(self, app: ASGIApp, folder: Path, local_only: bool) -> None:
        self.app = app
        self.folder = folder
        self.local_only = local_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                receive = await self.checked(Request(scope, receive))
            except Refusal as refusal:
                await refusal.response(scope, receive, send)
                return
        await self.app(scope, receive, send)

    async def checked(self, request: Request) -> Receive:
        if self.local_only:
            self.check_origin(request)
        route = request.scope["path"]
        if request.method in ("GET", "HEAD") and route.startswith(FILE_ROUTE):
            self.check_file(route.removeprefix(FILE_ROUTE))
            return request.receive
        if request.method in ("GET", "HEAD") and READ_ROUTES.fullmatch(route):
            return request.receive
        if request.method != "POST" or route not in (*EVENT_ROUTES, *UPLOAD_ROUTES):
            raise Refusal(404, "The page has no such part.")
        body = await read_body(request)
        if route in EVENT_ROUTES:
            try:
                json.loads(body, object_hook=self.check_named_file)
            except (ValueError, RecursionError) as error:
                raise Refusal(400, "This is no event of the page.") from error
        return replaying(body, request.receive)

    def check_origin(self, request: Request) -> None:
        addresses = [f"//{request.headers.get('host', '')}", *request.headers.getlist("origin")]
        if any(urlsplit(address).hostname not in LOOPBACK_NAMES for address in addresses):
            raise Refusal(403, "This page answers only as 127.0.0.1 or localhost. For other names, give it --host.")

    def check_file(self, name: object) -> None:
        path = Path(str(name))
        if ".." in path.parts or not path.is_relative_to(self.folder):
            raise Refusal(403, "The page serves only its own results.")

    def check_named_file(self, value: dict[str, object]) -> dict[str, object]:
        if "path" in value:
            self.check_file(value["path"])
        return value
