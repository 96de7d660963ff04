"""The life of a service, from its socket and its workers to the signal that ends it."""

import logging
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from ipaddress import ip_address

import uvicorn

from opgauge.definitions.sources import read_sources
from opgauge.records.errors import OpgaugeError
from opgauge.service.app import web_app
from opgauge.service.catalogue import Catalogue
from opgauge.service.gate import Gate
from opgauge.service.limits import LEAST_WORKERS, Limits
from opgauge.service.metrics import Metrics
from opgauge.service.paths import PathFilter
from opgauge.service.routes import guarded_routes, open_routes
from opgauge.service.submissions import Submissions
from opgauge.warm import Judge
from opgauge.workers.options import WorkerOptions

log = logging.getLogger(__name__)

# Longer than clients and proxies keep an idle connection, so that none sends on one just as it is closed.
KEEP_ALIVE_S = 120
# After a signal, a client that is still sending or receiving has this long.
GRACE_S = 5


class ServiceJudge(Judge):
    """A warm judge that always sandboxes. A candidate gets one worker, so that one which hangs leaves others free."""

    def __init__(self, worker_options: WorkerOptions, ray: str | None, *, own_kernels: bool) -> None:
        self.own_kernels = own_kernels
        self._start(replace(worker_options, least_workers=LEAST_WORKERS, sandbox=True), ray, shares_kernels=False)


def serve(
    sources: Sequence[str],
    address: tuple[str, int],
    token: str,
    limits: Limits,
    start_judge: Callable[[], Judge],
    announce: Callable[[str], None],
) -> None:
    """Serves until SIGTERM or Ctrl-C. Raises OpgaugeError if it cannot start, or if its judge breaks down."""
    with _ending_on_sigterm(), _listener(*address) as listener:
        loaded = read_sources(sources)
        # Ray installs a handler of its own when it connects.
        with start_judge() as judge, _ending_on_sigterm():
            paths, metrics = PathFilter({case.source for case in loaded}), Metrics()
            metrics.workers.set_function(lambda: judge._worker_count)
            catalogue, submissions = Catalogue(loaded, limits), Submissions(judge, limits, paths, metrics)
            routers = [guarded_routes(catalogue, submissions, metrics), open_routes(judge, submissions)]
            config = uvicorn.Config(
                Gate(web_app(routers, paths), token, limits.body_bytes, metrics),
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                timeout_keep_alive=KEEP_ALIVE_S,
                timeout_graceful_shutdown=GRACE_S,
            )
            announce(f"Serving on {_url(listener)}, on {judge.device}. Its OpenAPI page is at /docs.")
            _Server(config, judge, catalogue, submissions).run([listener])
            if judge._failure is not None:
                raise judge._failure


class _Server(uvicorn.Server):
    """A server that also keeps the submissions' time, and ends with its judge."""

    def __init__(self, config: uvicorn.Config, judge: Judge, catalogue: Catalogue, submissions: Submissions) -> None:
        super().__init__(config)
        self._judge, self._catalogue, self._submissions = judge, catalogue, submissions

    async def on_tick(self, counter: int) -> bool:
        self._submissions.expire()
        return await super().on_tick(counter) or self._judge._failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._catalogue.stop()
        self._submissions.stop()
        await super().shutdown(sockets)


def _listener(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise OpgaugeError(f"cannot listen on {host!r}, port {port}: {getattr(error, 'strerror', error)}") from None
    # Connections inherit this. Without it, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("the service speaks plain HTTP, so the network can read its token; use a tunnel or a TLS proxy")
    return listener


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


@contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """SIGTERM unwinds the block, and ends the program with status 0. uvicorn passes it on once it has shut down."""

    def end(*_: object) -> None:
        # A second signal must not cut short the stopping of the workers.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise SystemExit(0)

    previous = signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is end:
            signal.signal(signal.SIGTERM, previous)
