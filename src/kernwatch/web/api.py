"""The routes under /api/: the commands' JSON for the pages' parameters, uploads, and decisions.

Every answer is JSON, and no error reveals the server's files.
"""

import io
import json
import logging
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from datetime import UTC, datetime
from functools import partial
from http import HTTPMethod
from typing import Any, NamedTuple

import msgspec
import streamlit as st
from anyio import CapacityLimiter, to_thread
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from kernwatch.alerts.listing import get_alert
from kernwatch.alerts.stale import stale_alerts
from kernwatch.errors import InputError, JobError, KernwatchError, NotFoundError, unknown
from kernwatch.history.results import commit_results
from kernwatch.model.selection import SELECTION_KEYS
from kernwatch.report.alert_records import alert_records
from kernwatch.report.period import period_record
from kernwatch.report.records import result_records
from kernwatch.secrecy import redact
from kernwatch.store.database import Store, others_revision
from kernwatch.web import compare, report
from kernwatch.web.access import TOKEN_USER, is_token, request_settings, server_token
from kernwatch.web.alerts import PEOPLE_KEYS, chosen_alerts
from kernwatch.web.cache import RequestQueues
from kernwatch.web.view import SCOPE_KEYS, View
from kernwatch.workflows.alerts import triage
from kernwatch.workflows.context import Context
from kernwatch.workflows.dashboard import UploadTooLarge, health, require_within, store_upload
from kernwatch.workflows.workloads import workload_cost

# The order and length of a page's tables change no answer.
_OF_LINKS = (*SCOPE_KEYS, "as_of", "sort", "more")
_FILTERS = (*_OF_LINKS, *SELECTION_KEYS)
_SWITCH = {"1": True, "true": True, "0": False, "false": False}
MAX_BYTES = 64 << 20
MAX_DECISION_BYTES = 256 << 10
_REPORT_KEYS = ("runs", "read", "stored", "known", "refused", "refusals")
_log = logging.getLogger(__name__)


class Question(NamedTuple):
    answer: Callable[[View], Any]
    parameters: tuple[str, ...] = ()
    # What the answer depends on besides the store and the settings.
    moment: Callable[[View], Hashable] = lambda _view: None


class _Decision(msgspec.Struct, forbid_unknown_fields=True):
    """As the arguments of `kernwatch triage`."""

    id: str
    state: str | None = None
    note: str | None = None
    link: str | None = None
    by: str | None = None
    assign: str | None = None


def _results(view: View) -> list[dict[str, Any]]:
    commit, best = view.get("commit"), _is_on(view, "best")
    _, rows = commit_results(
        view.store, view.scope, view.selection, commit, settings=view.settings, best=best
    )
    return result_records(rows)


def _compare(view: View) -> dict[str, Any]:
    comparison = compare.load(view)
    if comparison is None:
        raise NotFoundError("There is no baseline: nothing was measured before the head.")
    return compare.record(view, comparison)


def _alerts(view: View) -> list[dict[str, Any]]:
    if alert_id := view.get("id"):
        alerts = [get_alert(view.store, alert_id, settings=view.settings)]
    else:
        alerts = chosen_alerts(view, closed=_is_on(view, "all"))
    return alert_records(view.store, alerts, settings=view.settings)


def _overdue(view: View) -> Hashable:
    """Only these alerts change with the time of day."""
    now = datetime.now(UTC).replace(tzinfo=None)
    return repr(list(stale_alerts(view.all_runs, now, view.settings.alerts)))


def _report(view: View) -> dict[str, Any]:
    return period_record(report.load(view), settings=view.settings)


def _workloads(view: View) -> list[dict[str, Any]]:
    context, commit = view.context, view.get("commit")
    names = view.parameters.get("name") or [own.name for own in context.workloads()]
    names = [f"{name}@{version}" for name in names] if (version := view.get("version")) else names
    costs = (own for name in names for own in workload_cost(name, view.scope, commit, context))
    return [vars(own) for own in costs if view.get("backend") in (None, own.backend)]


def _is_on(view: View, name: str) -> bool:
    return _SWITCH[view.one_of(name, _SWITCH, "0")]


QUESTIONS = {
    "results": Question(_results, (*_FILTERS, "commit", "best")),
    "compare": Question(_compare, (*_FILTERS, *compare.PARAMETERS, "verdict"), compare.moment),
    "alerts": Question(_alerts, (*_FILTERS, "id", "all", "state", "kind", *PEOPLE_KEYS), _overdue),
    "report": Question(
        _report, (*_FILTERS, *report.PARAMETERS), lambda view: report.load(view).until
    ),
    "workloads": Question(_workloads, (*_OF_LINKS, "name", "version", "commit", "backend", "last")),
    "health": Question(
        lambda view: health(view.all_runs, view.settings), moment=lambda _view: int(time.time())
    ),
}


def _require_token(request: Request, writes: str) -> None:
    if not server_token():
        raise HTTPException(403, f"{writes} are off. Start the server with KERNWATCH_TOKEN.")
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Headers are decoded as Latin-1, whatever was sent.
    if scheme.lower() != "bearer" or not is_token(given.strip().encode("latin-1")):
        message = "Send this server's token in the header `Authorization: Bearer TOKEN`."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def _receive(request: Request, check_size: Callable[[int], None]) -> bytes:
    check_size(int(request.headers.get("content-length", 0)))
    body = io.BytesIO()
    try:
        async for chunk in request.stream():
            body.write(chunk)
            check_size(body.tell())
    except ClientDisconnect:
        raise InputError("The upload was cut short, and nothing of it was stored.") from None
    return body.getvalue()


def _upload(body: bytes, context: Context) -> Response:
    report = store_upload(body, MAX_BYTES, context)
    answer = {key: getattr(report, key) for key in _REPORT_KEYS}
    if report.refused:
        return _json({"error": "Some rows were refused, and the rest are stored.", **answer}, 422)
    return _json(answer)


def _require_short(size: int) -> None:
    if size > MAX_DECISION_BYTES:
        raise UploadTooLarge(f"A decision holds {MAX_DECISION_BYTES >> 10} KiB. Shorten its note.")


def _decide(body: bytes, context: Context) -> Response:
    try:
        given = msgspec.json.decode(body, type=_Decision)
        if given.state is None and given.assign is None:
            raise ValueError("it has neither `state` nor `assign`")
    except (ValueError, msgspec.DecodeError) as error:
        keys = ", ".join(_Decision.__struct_fields__)
        raise InputError(
            f"The body is no decision: {str(error)[:200]}. Send a JSON object with the keys {keys}."
        ) from None
    (store := Store(context.store_path)).require_history()
    alert, decisions = triage(
        given.id,
        given.state,
        context,
        note=given.note or "",
        link=given.link or "",
        by=(given.by or "").strip() or TOKEN_USER,
        assignee=given.assign,
    )
    (record,) = alert_records(store, [alert], settings=context.settings)
    return _json(record | {"decisions": [*map(vars, decisions)]})


_UPLOAD, _TRIAGE = "runs", "triage"
# Threads of their own, so that requests waiting for the store hold up no page and no health check.
_THREADS = {
    name: CapacityLimiter(4 if name in QUESTIONS else 1) for name in (*QUESTIONS, _UPLOAD, _TRIAGE)
}
_QUEUES = RequestQueues[Response]()


def routes() -> list[Route]:
    """Streamlit puts its own routes under the base path, but not these."""
    parts = (st.get_option("server.baseUrlPath").strip("/"), "api", "{name:path}")
    return [Route("/" + "/".join(filter(None, parts)), _respond, methods=list(HTTPMethod))]


async def _respond(request: Request) -> Response:
    try:
        return await _answer(request.path_params["name"].removesuffix("/"), request)
    except HTTPException as error:
        return _error(error.status_code, error.detail, error.headers)
    except UploadTooLarge as error:
        return _error(413, str(error))
    except InputError as error:
        return _error(404 if isinstance(error, NotFoundError) else 400, str(error))
    except (JobError, OSError) as error:
        _log.error(redact(str(error)))
        return _error(503, "The store cannot be used now. The server's log says why.")
    except Exception:
        _log.error(redact(traceback.format_exc()))
        return _error(500, "kernwatch failed on this request. The server's log says where.")


async def _answer(name: str, request: Request) -> Response:
    if name not in _THREADS:
        raise HTTPException(404, str(unknown("route", name, _THREADS)))
    methods = ("GET", "HEAD") if name in QUESTIONS else ("POST",)
    if request.method not in methods:
        raise HTTPException(405, f"/api/{name} takes {methods[0]}.", {"Allow": ", ".join(methods)})

    async def run(work: Callable[[Context], Response]) -> Response:
        return await to_thread.run_sync(lambda: work(_context(request)), limiter=_THREADS[name])

    if name in QUESTIONS:
        parameters = _parameters(request, QUESTIONS[name].parameters)
        question = name, repr(sorted(parameters.items()))
        shared = await _QUEUES.answer(question, partial(run, partial(_ask, name, parameters)))
        return _response(shared.body)
    _require_token(request, "Uploads" if name == _UPLOAD else "Decisions over HTTP")
    _parameters(request, ())
    if name == _UPLOAD:
        work = partial(_upload, await _receive(request, partial(require_within, MAX_BYTES)))
    else:
        work = partial(_decide, await _receive(request, _require_short))
    path = await to_thread.run_sync(lambda: _context(request).store_path, limiter=_THREADS[name])
    async with _QUEUES.writing(partial(others_revision, path.resolve())):
        return await run(work)


def _ask(name: str, parameters: dict[str, list[str]], context: Context) -> Response:
    (store := Store(context.store_path)).require_history()
    question, view = QUESTIONS[name], View(name, store, {**parameters}, context.settings, asks=True)
    view.go_back()
    key = "JSON", name, repr(sorted(parameters.items())), question.moment(view)
    return _response(view.remember(key, lambda: _encoded(question.answer(view))))


def _parameters(request: Request, known: Collection[str]) -> dict[str, list[str]]:
    """A misspelt filter is refused: if ignored, it would give a wrong answer that looks right."""
    given = defaultdict(list)
    for name, value in request.query_params.multi_items():
        if name not in known:
            takes = ", ".join(sorted(known)) or "none"
            raise InputError(f"Unknown parameter {name!r}. This route takes: {takes}.")
        # A bare `?all` is a switch that is on.
        if value := value or ("1" if name in ("all", "best", "unowned") else ""):
            given[name].append(value)
    return dict(given)


def _context(request: Request) -> Context:
    """Bad settings, or a file that is no store, are the server's fault and not the request's."""
    try:
        settings = request_settings(request.scope)
        with Store(path := settings.store_path()).read():
            return Context(settings, path)
    except KernwatchError as error:
        raise JobError(str(error)) from error


def _error(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return _json({"error": message}, status, headers)


def _json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return _response(_encoded(value), status, headers)


def _encoded(value: object) -> bytes:
    return (json.dumps(value, separators=(",", ":"), allow_nan=False) + "\n").encode()


def _response(
    body: bytes | memoryview, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    fixed = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(body, status, {**fixed, **(headers or {})}, "application/json")
