"""How an error becomes an HTTP response. Every one has the body `{"error": {"code", "message"}}`."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from handrail.errors import Code, HandrailError
from handrail.host.disclosure import PLAIN_WORDS
from handrail.messages import storable

log = logging.getLogger("handrail.host")

_STATUSES: dict[Code, int] = {
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "CONFLICT": 409,
    "DEFINITION_CHANGED": 409,
    "LIMIT_EXCEEDED": 413,
    "STORAGE_UNAVAILABLE": 503,
}
# Their messages name files, servers and definitions, which are no business of an end user's.
_INTERNAL: tuple[Code, ...] = ("STORAGE_UNAVAILABLE", "DEFINITION_CHANGED", "INVALID_CONFIG")
_PROBLEMS_SHOWN = 5


class Refusal(HandrailError):
    """An error that has an HTTP status of its own."""

    def __init__(self, status: int, code: Code, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(code, message)
        self.status = status
        self.headers = headers


def log_setback(what: str, error: Exception) -> None:
    """For background work, which is tried again whatever went wrong."""
    log.warning("%s: %s", what, error, exc_info=None if isinstance(error, HandrailError) else error)


def unauthenticated(message: str) -> Refusal:
    return Refusal(401, "PERMISSION_DENIED", message, {"WWW-Authenticate": "Bearer"})


def status_of(error: HandrailError) -> int:
    return error.status if isinstance(error, Refusal) else _STATUSES.get(error.code, 422)


def is_from_staff(request: Request) -> bool:
    caller = getattr(request.state, "handrail_caller", None)
    return caller is not None and caller.is_staff


def message_of(error: HandrailError, is_staff: bool) -> str:
    """What a caller is told of a request that was refused. What is kept from them goes to the log."""
    if is_staff or error.code not in _INTERNAL:
        return error.message
    log.warning("a request was refused: %s", error)
    return PLAIN_WORDS[error.code]


def response_to(error: HandrailError, is_staff: bool = False) -> JSONResponse:
    headers = error.headers if isinstance(error, Refusal) else None
    return _response(status_of(error), error.code, message_of(error, is_staff), headers)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(HandrailError)
    async def refused(request: Request, error: HandrailError) -> JSONResponse:
        return response_to(error, is_from_staff(request))

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
        if isinstance(error.body, bytes):
            return _response(422, "INVALID_INPUT", "send the body as JSON, with Content-Type: application/json")
        if (first := error.errors()[0])["type"] == "json_invalid":
            where = f"{first['ctx']['error']} at character {first['loc'][-1]}"
            return _response(422, "INVALID_INPUT", f"the body is not valid JSON: {where}")
        problems = (
            f"{'.'.join(map(str, each['loc'])):.100}: {each['msg']:.200}" for each in error.errors()[:_PROBLEMS_SHOWN]
        )
        return _response(422, "INVALID_INPUT", "; ".join(problems))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> JSONResponse:
        if isinstance(error.__cause__, ValueError | RecursionError):  # FastAPI could not decode the body.
            return _response(422, "INVALID_INPUT", "the body cannot be read as JSON in UTF-8")
        codes = {401: "PERMISSION_DENIED", 403: "PERMISSION_DENIED", 404: "NOT_FOUND"}
        message = str(error.detail or HTTPStatus(error.status_code).phrase)
        return _response(error.status_code, codes.get(error.status_code, "INVALID_INPUT"), message, error.headers)


def _response(status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"error": {"code": code, "message": storable(message)}}, status, headers)
