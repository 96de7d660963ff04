"""This is `opgauge serve`, which puts the warm judge behind HTTP."""

import os
import re
from functools import partial
from importlib.util import find_spec

import click

from opgauge.cases.filters import parse_size
from opgauge.cli.options import own_kernels_option
from opgauge.records.errors import OpgaugeError, missing_extra
from opgauge.records.kernel import DEVICES
from opgauge.service.limits import LEAST_WORKERS, Limits
from opgauge.workers.options import DEFAULT_TIMEOUT_S, WorkerOptions

TOKEN_VARIABLE = "OPGAUGE_TOKEN"
_PACKAGES = ("fastapi", "fastapi_offline", "prometheus_client", "uvicorn")
_COUNT = click.IntRange(min=1)


def _size(context: click.Context, option: click.Parameter, given: str) -> int:
    try:
        return parse_size(given)
    except OpgaugeError as error:
        raise click.BadParameter(str(error)) from None


@click.command("serve")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8642, metavar="N", help="0 takes any free port.")
@click.option("--device", type=click.Choice(DEVICES, case_sensitive=False), help="[default: the best there is]")
@click.option("--timeout", default=DEFAULT_TIMEOUT_S, metavar="SECONDS", help="For an import, and for each call.")
@click.option("--workers", type=int, metavar="N", help=f"On each device. [default: {LEAST_WORKERS}, or more on CUDA]")
@click.option("--ray", metavar="ADDRESS|local", help="Use a Ray cluster's devices, or start a private cluster.")
@click.option("--warm-cache", is_flag=True, help="Do not flush the GPU's L2 before each timed call.")
@own_kernels_option
@click.option("--queue", type=_COUNT, default=Limits.queue, metavar="N", help="Submissions that may be open at once.")
@click.option("--max-body", default="1MiB", callback=_size, metavar="SIZE", help="The largest request.")
@click.option("--max-cases", type=_COUNT, default=Limits.cases, metavar="N", help="Cases in one submission.")
@click.option("--max-bytes", default="1GiB", callback=_size, metavar="SIZE", help="The largest case of a client's.")
@click.option("--keep", type=_COUNT, default=Limits.keep_s, metavar="SECONDS", help="How long an answer is kept.")
def serve_command(
    sources: tuple[str, ...],
    host: str,
    port: int,
    device: str | None,
    timeout: float,
    workers: int | None,
    ray: str | None,
    warm_cache: bool,
    own_kernels: bool,
    queue: int,
    max_body: int,
    max_cases: int,
    max_bytes: int,
    keep: int,
) -> None:
    """Judge kernels that come over HTTP, each in a sandbox.

    Clients must send the token that is in OPGAUGE_TOKEN. They give cases of their own, or choose among those of the
    bundled suites and of each SOURCE, which is a definition, a case file or a folder of them.
    """
    token = _take_token()
    if not all(map(find_spec, _PACKAGES)):
        raise OpgaugeError(missing_extra("opgauge serve", "serve"))
    from opgauge.service.server import ServiceJudge, serve

    limits = Limits(queue=queue, body_bytes=max_body, cases=max_cases, case_bytes=max_bytes, keep_s=keep)
    worker_options = WorkerOptions(device=device, workers=workers, timeout=timeout, warm_cache=warm_cache)
    start_judge = partial(ServiceJudge, worker_options, ray, own_kernels=own_kernels)
    serve(sources, (host, port), token, limits, start_judge, click.echo)


def _take_token() -> str:
    """Takes it out of the environment, so that no process that the service starts inherits it."""
    token = os.environ.pop(TOKEN_VARIABLE, "").strip()
    if not token:
        raise OpgaugeError(f"the service needs a token: export {TOKEN_VARIABLE}=$(openssl rand -hex 32)")
    if not re.fullmatch(r"[!-~]+", token):
        raise OpgaugeError(f"{TOKEN_VARIABLE} must be printable ASCII without spaces, since it travels in a header")
    return token
