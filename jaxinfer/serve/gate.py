"""What every request passes first: the API key, the queue's length and the body's size."""

import asyncio
import hmac
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxinfer.serve.wire import ApiError, json_response


class Queue:
    """Counts samples from their request's arrival to the last byte of its reply."""

    def __init__(self, limit: int) -> None:
        self.limit, self.length = limit, 0

    def check_room(self, count: int) -> None:
        if self.length + count > self.limit:
            raise ApiError(429, f"The queue is full (--max-queue-length is {self.limit}). Try again later.")

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        self.check_room(count)
        self.length += count
        try:
            yield
        finally:
            self.length -= count


def cleanup_of(request: Request) -> AsyncExitStack:
    """It is closed when the reply has been sent, or as soon as the client has gone."""
    return request.scope["cleanup"]


class Gate:
    """ASGI middleware. It reads the whole body, and cancels the route if the client disconnects."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], max_body_bytes: int, queue: Queue) -> None:
        self._app, self._max_body_bytes, self._queue = app, max_body_bytes, queue
        self._keys = [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        if (request.method, scope["path"]) != ("GET", "/health") and not self._authorised(request.headers):
            refusal = json_response('{"error":"Unauthorized"}', 401, {"WWW-Authenticate": "Bearer"})
            return await refusal(scope, receive, send)
        async with AsyncExitStack() as cleanup:
            scope["cleanup"], body = cleanup, b""
            try:
                if request.method == "POST":
                    cleanup.enter_context(self._queue.holding(1))
                    body = await self._read(request)
            except ApiError as error:
                await error.response()(scope, receive, send)
            except ClientDisconnect:
                pass
            else:
                await self._answer(scope, body, receive, send)

    def _authorised(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(token.encode("latin-1"), key) for key in self._keys]
        return not self._keys or (scheme.lower() == "bearer" and any(matches))

    async def _read(self, request: Request) -> bytes:
        limit, body = self._max_body_bytes, bytearray()
        if int(request.headers.get("content-length", 0)) <= limit:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    break
            else:
                return bytes(body)
        raise ApiError(413, f"The body has more than {limit} bytes. Send less, or raise --max-body-bytes.")

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})

        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answer = asyncio.ensure_future(self._app(scope, messages.get, send))
        gone = asyncio.create_task(wait_for_disconnect())
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            answer.cancel()
            await asyncio.wait([answer])
        if not answer.cancelled():
            answer.result()
