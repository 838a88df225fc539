"""What every request passes first: the API key, the queue's length, the body's size and the client's pace."""

import asyncio
import hmac
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress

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


def places_of(request: Request) -> ExitStack:
    """For places in the queue. It is closed with the last byte, before the client's next request can come."""
    return request.scope["places"]


class _Sender:
    """Sends a reply, and knows how far it has got."""

    def __init__(self, send: Send) -> None:
        self._send, self.places = send, ExitStack()
        self._begun = self._in_events = False
        self._sending_since: float | None = None

    async def __call__(self, message: Message) -> None:
        self._sending_since = time.monotonic()
        await self._send(message)
        self._sending_since = None
        if message["type"] == "http.response.start":
            kind = Headers(raw=message["headers"]).get("content-type", "")
            self._begun, self._in_events = True, kind.startswith("text/event-stream")
        elif not message.get("more_body"):
            self._in_events = False
            self.places.close()

    @property
    def stalled_seconds(self) -> float:
        return 0 if self._sending_since is None else time.monotonic() - self._sending_since

    async def end_with(self, error: ApiError, scope: Scope, receive: Receive) -> None:
        if not self._begun:
            await error.response(scope["path"], {"Connection": "close"})(scope, receive, self)
        elif self._in_events:
            await self({"type": "http.response.body", "body": error.last_events(scope["path"])})


class Gate:
    """ASGI middleware. It reads the whole body, and cancels the route if the client disconnects or stalls."""

    def __init__(
        self, app: ASGIApp, api_keys: Sequence[str], max_body_bytes: int, queue: Queue, client_timeout: float
    ) -> None:
        self._app, self._max_body_bytes, self._queue = app, max_body_bytes, queue
        self._client_timeout = client_timeout
        self._keys = [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        is_probe = request.method in ("GET", "HEAD") and scope["path"] == "/health"
        if not is_probe and not self._authorised(request.headers):
            refusal = json_response('{"error":"Unauthorized"}', 401, {"WWW-Authenticate": "Bearer"})
            return await refusal(scope, receive, send)
        sender = _Sender(send)
        try:
            await self._serve(request, sender)
        except asyncio.CancelledError:  # uvicorn would answer 500, or cut the stream short
            error = ApiError(503, "The server stopped before this request finished. Send it again.")
            with suppress(TimeoutError, asyncio.CancelledError):
                async with asyncio.timeout(1):
                    await sender.end_with(error, scope, receive)

    async def _serve(self, request: Request, send: _Sender) -> None:
        scope, receive = request.scope, request.receive
        async with AsyncExitStack() as cleanup:
            scope["cleanup"], scope["places"], body = cleanup, cleanup.enter_context(send.places), b""
            try:
                if request.method == "POST":
                    send.places.enter_context(self._queue.holding(1))
                    async with asyncio.timeout(self._client_timeout):
                        body = await self._read(request)
            except ApiError as error:
                await error.response(scope["path"])(scope, receive, send)
            except TimeoutError:
                message = (
                    f"The body took over {self._client_timeout} s. Send it faster, or raise --client-timeout."
                )
                await send.end_with(ApiError(408, message), scope, receive)
            except ClientDisconnect:
                pass
            else:
                await self._answer(scope, body, receive, send)

    def _authorised(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Anthropic's clients send the second.
        offered = [token * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
        matches = [hmac.compare_digest(one.encode("latin-1"), key) for one in offered for key in self._keys]
        return not self._keys or any(matches)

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

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: _Sender) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})

        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answer = asyncio.ensure_future(self._app(scope, messages.get, send))
        gone = asyncio.create_task(wait_for_disconnect())
        try:
            # A client that has stopped reading would keep its places in the queue for ever.
            while (
                not (answer.done() or gone.done())
                and (left := self._client_timeout - send.stalled_seconds) > 0
            ):
                await asyncio.wait([answer, gone], timeout=left, return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            answer.cancel()
            await asyncio.wait([answer])
        if not answer.cancelled():
            answer.result()
