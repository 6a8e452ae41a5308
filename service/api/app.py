"""The FastAPI application, and the uvicorn server that runs it on the store's event loop."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import Depends, FastAPI

import tensorlib as tl
from tensorlib._core import limits

from ..store.engine import Engine
from ..tokens import Tokens
from . import (
    channels,
    drafts,
    metrics,
    objects,
    page,
    previews,
    problems,
    queries,
    queues,
    reading,
    status,
    tensors,
)
from .connection import BoundedProtocol
from .guard import Guard, cors_origins
from .openapi import Application


def create_app(engine: Engine) -> FastAPI:
    app = Application(
        title="tensorlib",
        version=tl.__version__,
        summary="Tensors in shared memory: handles, metadata and sliced views",
        docs_url=None,  # FastAPI's pages run scripts from another site; page.py has ours
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.engine = engine
    problems.install(app)
    for module in (reading, tensors, drafts, queues, channels, status, objects, previews):
        app.include_router(module.router, dependencies=[Depends(queries.refuse_repeats)])
    for module in (metrics, page):
        app.include_router(module.router)
    return app


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, tokens: Tokens | None, listener: socket.socket) -> None:
        BoundedProtocol.stall_timeout = engine.settings.stall_timeout
        config = uvicorn.Config(
            Guard(create_app(engine), tokens, engine.tally, cors_origins(engine.settings)),
            interface="asgi3",
            http=BoundedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            limit_concurrency=limits.CONNECTIONS,
            timeout_graceful_shutdown=1,
            ssl_certfile=engine.settings.tls_cert,
            ssl_keyfile=engine.settings.tls_key,
        )
        config.load()
        super().__init__(config)
        self._listener = listener

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the service handles them, as it may also run without HTTP

    async def run_here(self) -> None:
        await self.serve([self._listener])
