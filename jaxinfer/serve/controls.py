"""What a trainer asks of a server: to sleep, to wake, to forget its cache and to take new weights."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Request, Response

from jaxinfer.instance.async_streams import AsyncStreams
from jaxinfer.serve.options import ServerOptions
from jaxinfer.serve.protocol import UpdateWeightsBody, takes
from jaxinfer.serve.replies import served_fingerprint
from jaxinfer.serve.wire import ApiError, json_response, to_json


class Controls:
    """They run one at a time, and one that has begun ends even if its client leaves."""

    def __init__(self, streams: AsyncStreams) -> None:
        self._streams, self._instance = streams, streams.instance
        self._thread = ThreadPoolExecutor(1, "jaxinfer-controls")
        self._busy = False
        self.sleep_level = 0  # set as soon as running requests start to drain

    @property
    def moving_weights(self) -> bool:
        """This takes as long as the model is large, and no step shows that the engine lives meanwhile."""
        return self._busy and not self._instance.loop.engine.unfinished

    def check_awake(self) -> None:
        if self.sleep_level:
            raise ApiError(503, "The server is asleep. Send this again after POST /wake_up.")

    def add_routes(self, app: FastAPI, options: ServerOptions) -> None:
        if options.enable_sleep_mode:
            self._add_sleep_routes(app)
        if options.enable_update_weights:

            @app.post("/update_weights", openapi_extra=takes(UpdateWeightsBody))
            async def update_weights(request: Request) -> Response:
                body = await asyncio.to_thread(UpdateWeightsBody.parse, await request.body())
                # A Path is never looked up on the hub, so a request cannot start a download.
                await self._run(partial(self._instance.update_weights, Path(body.path)))
                return _reply(system_fingerprint=served_fingerprint(self._instance.fingerprint, options))

    def _add_sleep_routes(self, app: FastAPI) -> None:
        instance = self._instance

        @app.post("/sleep")
        async def sleep(
            level: Annotated[int, Query(ge=1, le=2)] = 1,
            keep_weights: bool = False,
            mode: Literal["wait"] = "wait",  # vLLM's other modes abort or pause running requests
        ) -> Response:
            if keep_weights and level == 2:
                raise ApiError(
                    400, "Level 2 takes the weights off the device. Use level 1 with keep_weights."
                )

            def fall_asleep() -> None:
                self.sleep_level = level
                instance.sleep(keep_weights)

            await self._run(fall_asleep)
            return _reply(status="sleeping", level=level)

        @app.post("/wake_up")
        async def wake_up(
            tags: Annotated[list[Literal["weights", "kv_cache"]] | None, Query()] = None,
        ) -> Response:
            await self._run(partial(instance.wake_up, pool=not tags or "kv_cache" in tags))
            return _reply(status="sleeping" if instance.is_sleeping() else "awake", tags=tags)

        @app.get("/is_sleeping")
        async def is_sleeping() -> Response:
            return _reply(is_sleeping=instance.is_sleeping())

        @app.post("/reset_prefix_cache")
        async def reset_prefix_cache() -> Response:
            await self._run(instance.reset_prefix_cache)
            return _reply(success=True)

    async def _run(self, control: Callable[[], None]) -> None:
        def run() -> None:
            self._busy = True
            try:
                control()
            finally:
                self._busy = False
                if not self._instance.is_sleeping():
                    self.sleep_level = 0

        self._streams.check_alive()
        outcome = asyncio.get_running_loop().run_in_executor(self._thread, run)
        try:
            while not outcome.done():
                await asyncio.wait([outcome], timeout=1)
                self._streams.check_alive()  # a hung engine would never answer
            outcome.result()
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        finally:
            outcome.cancel()


def _reply(**fields: object) -> Response:
    return json_response(to_json(fields))
