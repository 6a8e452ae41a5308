"""A service's life: start, serve, stop."""

import asyncio
import gc
import importlib
import logging
import os
import resource
import shlex
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

import uvloop

from tensorlib._core.control import is_served
from tensorlib._core.directory import own_default_path
from tensorlib._core.errors import Busy, InvalidInput, ServiceUnavailable
from tensorlib._core.text import format_size, quoted

from . import tokens
from .control import credentials
from .control.server import ControlServer
from .settings import Settings, is_loopback
from .store.engine import Engine
from .store.linux.files import already_served

if TYPE_CHECKING:
    from .api.app import Server

log = logging.getLogger("tensorlib")


def run(settings: Settings, banner: bool, on_ready: Callable[[str], None] | None) -> NoReturn:
    if settings.http and not settings.auth and not is_loopback(settings.host):
        raise InvalidInput(
            f"--no-auth is for loopback only, and {quoted(settings.host)} is not; use a token"
        )
    if settings.tls_key and not settings.tls_cert:
        raise InvalidInput("--tls-key needs --tls-cert")
    if settings.advertise or settings.peers:
        from .peers import check_settings

        settings = check_settings(settings)
    credentials.check(settings)
    if _is_taken(settings.store):
        raise already_served(settings.store)
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.setswitchinterval(0.001)  # so that a busy thread delays a small request only briefly
    uvloop.run(_serve(settings, banner, on_ready))
    raise AssertionError


def _is_taken(store: str) -> bool:
    """The lock decides between services that start together, but a cleaner may have removed it."""
    try:
        return is_served(store)
    except OSError:  # opening the store explains it
        return False


async def _serve(settings: Settings, banner: bool, on_ready: Callable[[str], None] | None) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    gc.disable()  # recovery makes many objects and no garbage
    engine = Engine(settings)
    gc.enable()
    listener = _listen(settings) if settings.http else None
    if settings.restore and engine.awaits_restore:
        await _restore(engine, settings.restore, stopping)
    elif settings.restore:
        log.info("the store is not new, so it is not restored from %s", quoted(settings.restore))
    engine.announce(url := _url(settings, listener) if listener else None)
    keys = _tokens(engine) if listener and settings.auth else None
    control = ControlServer(engine, stopping.set)
    tasks = [asyncio.create_task(engine.run_housekeeping()), asyncio.create_task(stopping.wait())]
    http = await _http(engine, keys, listener) if listener else None
    if http:
        tasks.append(asyncio.create_task(http.run_here()))
    gc.freeze()  # a full collection would otherwise pause every request for tens of milliseconds
    if settings.temporary_for is None:
        _greet(engine, url, banner)
    else:
        with suppress(BrokenPipeError):  # the owner has ended, so housekeeping removes the store
            print("ready", flush=True)
    if on_ready:
        on_ready(settings.store)

    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    control.close()
    failure = next(filter(None, (task.exception() for task in done)), None)
    if http:
        http.should_exit = True
        await asyncio.wait(tasks[2:], timeout=0.8)  # event streams never end by themselves
    _finish(engine, failure)


async def _restore(engine: Engine, path: str, stopping: asyncio.Event) -> None:
    from .control.first_start import restore

    tasks = [asyncio.create_task(restore(engine, path)), asyncio.create_task(stopping.wait())]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    if stopping.is_set():
        log.info("stopped during the restore, which the next start begins again")
        os._exit(0)
    tasks[1].cancel()
    tasks[0].result()


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise Busy(
            f"cannot listen on {quoted(settings.host)}, port {settings.port} "
            f"({os.strerror(error.errno) if error.errno and error.errno > 0 else error}); "
            "choose another --host or --port"
        ) from None


def _url(settings: Settings, listener: socket.socket) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    host = f"[{host}]" if ":" in host else host
    return f"{'https' if settings.tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"


def _tokens(engine: Engine) -> tokens.Tokens:
    found = [tokens.find_or_make(engine.path, read_only) for read_only in (False, True)]
    if found[0] == found[1]:
        raise InvalidInput("the read-only token equals the full one; change TENSORLIB_READ_TOKEN")
    for read_only in (False, True):
        engine.write_secret(tokens.file_of(read_only), found[read_only].encode())
    return tokens.Tokens(*found)


async def _http(engine: Engine, keys: tokens.Tokens | None, listener: socket.socket) -> "Server":
    # FastAPI is slow to import, and local clients need not wait for it.
    await asyncio.to_thread(importlib.import_module, ".api.app", __package__)
    from .api.app import Server

    try:
        return Server(engine, keys, listener)
    except OSError as error:
        raise InvalidInput(
            f"cannot load the TLS certificate and key ({error}); give PEM files that match"
        ) from None


def _store_flag(path: str) -> str:
    return "" if path == own_default_path() else f" --store {shlex.quote(path)}"


def _greet(engine: Engine, url: str | None, banner: bool) -> None:
    stats, settings = engine.stats(), engine.settings
    for warning in engine.warnings:
        log.warning("%s", warning)
    if not stats.leases:
        log.warning("file leases do not work here, so files are not reused and holders are unknown")
    use = f"{format_size(stats.capacity)}; {stats.objects} tensors use {format_size(stats.used)}"
    if not banner:
        log.info(
            "serving %s at %s, with a capacity of %s", quoted(stats.store), url or "no URL", use
        )
        return
    default = stats.store == own_default_path()
    lines = {
        "store": stats.store,
        "capacity": use,
        "python": f"store = tensorlib.connect({'' if default else repr(stats.store)})",
    }
    if url:
        header = f' -H "Authorization: Bearer $(tensorlib token{_store_flag(stats.store)})"'
        lines["http"] = f"curl{header if settings.auth else ''} {url}/v1/tensors"
    print("tensorlib is serving")
    for label, text in lines.items():
        print(f"  {label:9}{text if text.isprintable() else repr(text)}", flush=True)


def _finish(engine: Engine, failure: BaseException | None) -> NoReturn:
    folders = list(filter(None, (engine.path, engine.spill_path)))
    if engine.settings.temporary_for is not None:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    elif isinstance(failure, ServiceUnavailable):
        log.error("%s", failure)
    elif failure:
        log.error("the service failed; its tensors stay in the store", exc_info=failure)
    else:
        log.info(
            "stopped. %d tensors stay readable and use %s of memory; to free it: rm -r %s",
            len(engine),
            format_size(engine.drain()),
            shlex.join(folders),
        )
    # Threads may be deep in a copy. The store is whole at every step, so nothing waits for them.
    os._exit(1 if failure else 0)
