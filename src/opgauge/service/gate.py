"""The middleware that every request passes first. It checks the token before any of the body is read."""

import asyncio
import hashlib
import hmac
from contextlib import suppress
from http import HTTPStatus

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opgauge.service.metrics import Metrics

# A probe or a browser sends no token. These paths, and the page's files, say nothing about any kernel or case.
OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")
PAGE_FILES = "/docs/files"
# How long a client may go on sending a body that has been refused.
LINGER_S = 2.0


class Gate:
    """It answers 401 without the token, and 413 once a body has passed `most_bytes`, whether or not it is chunked."""

    def __init__(self, app: ASGIApp, token: str, most_bytes: int, metrics: Metrics) -> None:
        self._app, self._digest, self._most_bytes, self._metrics = app, _digest(token), most_bytes, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        exchange = _Exchange(headers, receive, send, self._most_bytes, self._metrics)
        if scope["path"] in OPEN_PATHS or scope["path"].startswith(f"{PAGE_FILES}/") or self._has_token(headers):
            # Every body is JSON, though curl and urllib call theirs a form unless they are told otherwise.
            MutableHeaders(scope=scope)["content-type"] = "application/json"
            await self._app(scope, exchange.receive, exchange.send)
            return
        cause = "the header `Authorization: Bearer TOKEN` is missing, or has the wrong token"
        refusal = JSONResponse({"detail": cause}, HTTPStatus.UNAUTHORIZED, {"WWW-Authenticate": "Bearer"})
        await refusal(scope, receive, exchange.send)

    def _has_token(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        return hmac.compare_digest(_digest(token.strip()), self._digest) and scheme.lower() == "bearer"


def _digest(token: str) -> bytes:
    """Digests have one length, so the time of a comparison does not even tell the token's."""
    return hashlib.sha256(token.encode()).digest()


class _Exchange:
    """One request and its response.

    Closing a socket with unread data resets it, and a client that is still sending then never sees the response. So
    a refusal is sent at once, but it is ended only when the rest of the body has been dropped, or time is up.
    """

    def __init__(self, headers: Headers, receive: Receive, send: Send, most_bytes: int, metrics: Metrics) -> None:
        self._receive, self._send, self._most_bytes, self._metrics = receive, send, most_bytes, metrics
        self._stated, self._received = int(headers.get("content-length", 0)), 0
        self._has_more = self._stated > 0 or "transfer-encoding" in headers

    async def receive(self) -> Message:
        if self._stated <= self._most_bytes:
            message = await self._next()
            if self._received <= self._most_bytes:
                return message
        raise HTTPException(413, f"the body is over the limit of {self._most_bytes:,} bytes")

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._metrics.responses.labels(int(message["status"])).inc()
        elif self._has_more and not message.get("more_body"):
            await self._send({**message, "more_body": True})
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_S):
                    while self._has_more:
                        await self._next()
            message = {"type": "http.response.body"}
        await self._send(message)

    async def _next(self) -> Message:
        message = await self._receive()
        self._received += len(message.get("body", b""))
        self._has_more = message.get("more_body", False)
        return message
