"""The service's routes."""

import asyncio
import time
from contextlib import suppress
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.security import HTTPBearer
from prometheus_client.exposition import choose_encoder

from opgauge.kernels.layout import folder_names, function_name
from opgauge.service.catalogue import Catalogue
from opgauge.service.limits import MAX_WAIT_S
from opgauge.service.metrics import Metrics
from opgauge.service.schemas import Answer, Candidate, Health, ListedCase, Problem, Progress, Selection
from opgauge.service.submissions import Entry, Submissions
from opgauge.warm import Judge

_PROBLEMS = {
    400: "The body is not JSON.",
    401: "The token is missing or wrong.",
    404: "The submission is unknown, was deleted or has expired.",
    413: "The body is too large.",
    422: "A field or a case is not valid, or is past a limit.",
    429: "The queue is full.",
    500: "The submission could not be judged, as when its definition is broken.",
    503: "The service is stopping.",
}
# nginx's status for a client that has gone. Only the metrics ever see it.
_CLIENT_GONE = 499


def open_routes(judge: Judge, submissions: Submissions) -> APIRouter:
    """The routes that need no token."""
    router = APIRouter()

    @router.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    @router.get("/health", responses=_problems(503))
    async def health() -> Health:
        """Whether the service takes submissions."""
        submissions.require_running()
        return Health(device=judge.device, workers=judge._worker_count)

    return router


def guarded_routes(catalogue: Catalogue, submissions: Submissions, metrics: Metrics) -> APIRouter:
    """The routes behind the token. `Gate` checks it, and the dependency here only puts it on the OpenAPI page."""
    router = APIRouter(dependencies=[Depends(HTTPBearer(auto_error=False))], responses=_problems(401))

    async def submitted(candidate: Candidate, *, is_polled: bool) -> Entry:
        submissions.require_room()
        return submissions.submit(candidate, await catalogue.to_judge(candidate), is_polled=is_polled)

    @router.post("/v1/judge", response_model=Answer, responses=_problems(400, 413, 422, 429, 500, 503))
    async def judge(candidate: Candidate, request: Request) -> Response:
        """Judges a candidate, and answers when that is done. Closing the connection cancels it."""
        entry = await submitted(candidate, is_polled=False)
        await _wait(entry, request, None)
        if entry.ended.is_set():
            return _response(entry)
        submissions.discard(entry)
        return Response(status_code=_CLIENT_GONE)

    @router.post("/v1/submissions", status_code=202, responses=_problems(400, 413, 422, 429, 503))
    async def submit(candidate: Candidate, response: Response) -> Progress:
        """Queues a candidate, and answers at once with the id to poll."""
        entry = await submitted(candidate, is_polled=True)
        response.headers["Location"] = f"/v1/submissions/{entry.id}"
        return _progress(entry)

    pending: dict[int | str, dict[str, Any]] = {202: {"model": Progress, "description": "It has not ended."}}

    @router.get("/v1/submissions/{id}", response_model=Answer, responses=pending | _problems(404, 422, 500, 503))
    async def poll(id: str, request: Request, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_S)] = 0) -> Response:
        """Gives the submission's answer, or its progress if it has not ended within `wait` seconds."""
        entry = submissions.find(id)
        entry.pollers += 1
        try:
            await _wait(entry, request, wait)
        finally:
            entry.pollers -= 1
        if entry.ended.is_set():
            return _response(entry)
        entry.touched = time.monotonic()
        return JSONResponse(_progress(entry).model_dump(), HTTPStatus.ACCEPTED)

    @router.delete("/v1/submissions/{id}", status_code=204, responses=_problems(404, 422))
    async def delete(id: str) -> None:
        """Cancels the submission, even while it runs. If it has ended, this frees its answer."""
        submissions.discard(submissions.find(id))

    @router.get("/v1/cases", responses=_problems(422, 503))
    async def cases(selection: Annotated[Selection, Query()]) -> list[ListedCase]:
        """Lists the cases that a submission with the same fields would be judged on."""
        return [
            ListedCase(
                id=case.id,
                op=case.op,
                args=case.args,
                nbytes=case.nbytes,
                function=function_name(folder_names(case.op)[-1], ".py"),
            )
            for case in await catalogue.listed(selection)
        ]

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus(request: Request) -> Response:
        """Gives the metrics in Prometheus's format."""
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    return router


async def _wait(entry: Entry, request: Request, limit_s: float | None) -> None:
    """Waits until the submission ends, the client disconnects or the time is up."""

    async def disconnected() -> None:
        with suppress(HTTPException):
            while (await request.receive())["type"] != "http.disconnect":
                pass

    tasks = [asyncio.create_task(entry.ended.wait()), asyncio.create_task(disconnected())]
    try:
        await asyncio.wait(tasks, timeout=limit_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()


def _response(entry: Entry) -> Response:
    return Response(entry.body, entry.status, media_type="application/json")


def _progress(entry: Entry) -> Progress:
    assert entry.submission is not None
    return Progress(id=entry.id, jobs=len(entry.submission._jobs), jobs_ended=len(entry.submission._arrived))


def _problems(*codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": Problem, "description": _PROBLEMS[code]} for code in codes}
