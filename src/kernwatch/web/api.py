"""The routes under /api/. Every answer is JSON, and no error tells of the server's files."""

import json
import logging
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from http import HTTPMethod

import streamlit as st
from anyio import CapacityLimiter, to_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kernwatch.errors import InputError, JobError, KernwatchError, unknown
from kernwatch.secrecy import redact
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.web import upload
from kernwatch.web.answers import QUESTIONS
from kernwatch.web.view import View

_UPLOAD = "runs"
# Threads of their own, so that requests waiting for the store hold up no page and no health check.
_THREADS = {name: CapacityLimiter(4) for name in QUESTIONS} | {_UPLOAD: CapacityLimiter(1)}
# A sound question about something that the store does not have.
_ABSENT = re.compile(r"Unknown (commit|alert|project|branch|device|variant)|There is no ")
_log = logging.getLogger(__name__)


def routes() -> list[Route]:
    """Streamlit puts its own routes under the base path, but not these."""
    parts = (st.get_option("server.baseUrlPath").strip("/"), "api", "{name:path}")
    return [Route("/" + "/".join(filter(None, parts)), _respond, methods=list(HTTPMethod))]


async def _respond(request: Request) -> Response:
    try:
        return await _answer(request.path_params["name"].removesuffix("/"), request)
    except HTTPException as error:
        return _error(error.status_code, error.detail, error.headers)
    except upload.PartlyStored as partly:
        return _json(partly.answer, 422)
    except InputError as error:
        return _error(404 if _ABSENT.match(str(error)) else 400, str(error))
    except (JobError, OSError) as error:
        _log.error(redact(str(error)))
        return _error(503, "The store cannot be used now. The server's log says why.")
    except Exception:
        _log.error(redact(traceback.format_exc()))
        return _error(500, "kernwatch failed on this request. The server's log says where.")


async def _answer(name: str, request: Request) -> Response:
    if name not in _THREADS:
        raise HTTPException(404, str(unknown("route", name, _THREADS)))
    methods = ("POST",) if name == _UPLOAD else ("GET", "HEAD")
    if request.method not in methods:
        raise HTTPException(405, f"/api/{name} takes {methods[0]}.", {"Allow": ", ".join(methods)})
    work: Callable[[Store], object]
    if name == _UPLOAD:
        upload.require_token(request)
        _parameters(request, ())
        work = partial(upload.store_runs, body=await upload.receive(request))
    else:
        work = partial(_ask, name, _parameters(request, QUESTIONS[name].parameters))
    return await to_thread.run_sync(lambda: _json(work(_open_store())), limiter=_THREADS[name])


def _ask(name: str, parameters: dict[str, list[str]], store: Store) -> object:
    store.require_history()
    return QUESTIONS[name].answer(View(name, store, parameters))


def _parameters(request: Request, known: Collection[str]) -> dict[str, list[str]]:
    """A misspelt filter is refused: passed over, it would give a wrong answer that looks right."""
    given = defaultdict(list)
    for name, value in request.query_params.multi_items():
        if name not in known:
            takes = ", ".join(sorted(known)) or "none"
            raise InputError(f"Unknown parameter {name!r}. This route takes: {takes}.")
        # A bare `?all` is a switch that is on.
        if value := value or ("1" if name in ("all", "best") else ""):
            given[name].append(value)
    return dict(given)


def _open_store() -> Store:
    """Bad settings, or a file that is no store, are the server's fault and not the request's."""
    try:
        store = Store(load_settings().store_path())
        with store.read():
            return store
    except KernwatchError as error:
        raise JobError(str(error)) from error


def _error(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return _json({"error": message}, status, headers)


def _json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    body = json.dumps(value, separators=(",", ":"), allow_nan=False) + "\n"
    fixed = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(body, status, {**fixed, **(headers or {})}, "application/json")
