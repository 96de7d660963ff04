"""This module puts the web application together, and words its refusals."""

from http import HTTPStatus
from importlib.metadata import version
from json import JSONDecodeError
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline

from opgauge.records.errors import OpgaugeError
from opgauge.records.text import ends_of, valid_text
from opgauge.service.gate import PAGE_FILES
from opgauge.service.paths import PathFilter

CAUSES_SHOWN = 5
CAUSE_CHARACTERS = 2000


def web_app(routers: list[APIRouter], paths: PathFilter) -> FastAPI:
    """Its OpenAPI page loads no script from another host, since users type the token there."""

    async def refused(request: Request, error: Exception) -> Response:
        return _refusal(422, paths.apply(str(error)))

    app = FastAPIOffline(
        title="opgauge",
        summary="Is an operator kernel right, and is it faster?",
        version=version("opgauge"),
        redoc_url=None,
        static_url=PAGE_FILES,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={OpgaugeError: refused, RequestValidationError: _invalid, 400: _unreadable},
    )
    for router in routers:
        app.include_router(router)
    return app


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    """FastAPI's own answer would send the whole kernel back with each fault."""
    if isinstance(cause := error.__cause__, JSONDecodeError):
        return _refusal(HTTPStatus.BAD_REQUEST, f"the body is not JSON: {cause}")
    return _refusal(422, "; ".join(map(_described, error.errors()[:CAUSES_SHOWN])))


async def _unreadable(request: Request, error: Exception) -> Response:
    cause = "it is nested too deeply" if isinstance(error.__cause__, RecursionError) else error.__cause__
    return _refusal(HTTPStatus.BAD_REQUEST, f"the body is not JSON: {cause}")


def _described(fault: Any) -> str:
    place = ".".join(map(str, fault["loc"][1:] or fault["loc"]))
    cause = "there is no such field" if fault["type"] == "extra_forbidden" else fault["msg"]
    return f"{place}: {cause.removeprefix('Value error, ')}"


def _refusal(status: int, cause: str) -> Response:
    return JSONResponse({"detail": valid_text(ends_of(cause, CAUSE_CHARACTERS))}, status)
