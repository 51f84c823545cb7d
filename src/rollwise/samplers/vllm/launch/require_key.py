"""ASGI middleware that asks for the API key on every route. vLLM's own check leaves out those that load weights.

The server imports a copy of this file, perhaps in another environment, so it needs only the standard library.
"""

import os
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

Message = dict[str, Any]


class RequireKey:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app, self.expected = app, f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Message, receive: object, send: Callable[[Message], Awaitable[None]]) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or secrets.compare_digest(given, self.expected):
            await self.app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b""})
        else:
            await send({"type": "websocket.close"})
