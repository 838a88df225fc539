"""Runs an app under uvicorn, on a port that is claimed early and opened late."""

import contextlib
import logging
import resource
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from jaxinfer.serve.connection import timed_protocol

logger = logging.getLogger("jaxinfer")

_BACKLOG = 8192
# Longer than clients keep an idle connection, so that none is closed just as it is reused.
_KEEP_ALIVE_SECONDS = 75


class Listener:
    """Connections are refused until `serve` is called."""

    def __init__(self, host: str, port: int) -> None:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
            )[0]
            self._socket = socket.socket(family, kind, protocol)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
        except OSError as error:
            raise _refusal(host, port, error) from None

    def serve(
        self,
        app: ASGIApp,
        what: str,
        client_timeout: int,
        shutdown_timeout: int,
        log_requests: bool,
        log_level: str = "info",
    ) -> None:
        """Returns after SIGTERM, once the running requests have finished."""
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError, OSError):  # the usual 1,024 is too few for 1,000 clients
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        config = uvicorn.Config(
            app,
            http=timed_protocol(client_timeout),
            access_log=log_requests,
            log_level=log_level,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=shutdown_timeout,
            lifespan="on",
            ws="none",
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again when it is done, which would make a clean stop look like a kill.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        host, port = self._socket.getsockname()[:2]
        try:
            self._socket.listen(_BACKLOG)
        except OSError as error:
            raise _refusal(host, port, error) from None
        logger.info(f"Serving {what} at http://{f'[{host}]' if ':' in host else host}:{port}")
        server.run([self._socket])


def _refusal(host: str, port: int, error: OSError) -> ValueError:
    return ValueError(f"Cannot listen on {host}, port {port} ({error}). Choose another --host or --port.")
