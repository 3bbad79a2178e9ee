"""What every request to the console goes through: who is asking, whether a form is ours, and the page in reply."""

import hmac
import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from pydantic import AfterValidator

from handrail.errors import HandrailError
from handrail.host.access import Access
from handrail.host.caller import Caller
from handrail.host.console.rendering import address, templates
from handrail.host.console.sessions import Session, find_session, new_secret
from handrail.host.host import Host
from handrail.host.refusals import Refusal, is_from_staff, message_of, status_of, unauthenticated

_COOKIE = "handrail_console"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_OWN_PAGE = re.compile(r"[a-z-]+(\?[!-~]*)?")
_COUNTED_WAITS = 100

# A browser sends each line break of a form as CRLF.
Typed = Annotated[str, AfterValidator(lambda text: text.replace("\r\n", "\n"))]


@dataclass(frozen=True, slots=True)
class Visit:
    """`customer` is the runtime as the chat uses it: never as staff, so that it shows what a customer would see."""

    request: Request
    host: Host
    access: Access
    customer: Access
    can_sign_out: bool

    @property
    def can_chat(self) -> bool:
        return self.customer.caller.can >= {"submit", "read"}

    async def page(self, template: str, **values: Any) -> Response:
        """A page that is asked for again every moment or so, and is sent again only if it has changed."""
        waiting = len(await self.access.waits(limit=_COUNTED_WAITS)) if self.access.caller.is_staff else 0
        hues = {name: place % 6 for place, name in enumerate(self.host.runtime.graph.nodes)}
        response = render(self.request, template, visit=self, waiting=waiting, hues=hues, **values)
        response.headers["ETag"] = version = f'"{sha256(response.body).hexdigest()[:32]}"'
        if self.request.headers.get("if-none-match") == version:
            return Response(status_code=304, headers={"ETag": version})
        return response


async def identify(request: Request) -> Caller | None:
    return (await _signed_in(request))[0]


async def _signed_in(request: Request) -> tuple[Caller | None, Session | None]:
    host = Host.of(request)
    session = await find_session(host.runtime.store, secret_of(request))
    if session and session.token_id and host.authenticate:
        session = None  # It dates from before the application's own function took the place of tokens.
    if session is None:
        return await host.identify(request), None
    return (await host.tokens.caller_of(session.token_id) if session.token_id else session.caller), session


async def _visit(request: Request) -> Visit:
    host = Host.of(request)
    caller, session = await _signed_in(request)
    if caller is None:
        raise unauthenticated("you are not signed in; sign in from another tab, then try again")
    access = host.admit(request, caller)
    customer = Access(host.runtime, _as_customer((session and session.customer) or caller))
    return Visit(request, host, access, customer, session is not None)


SignedIn = Annotated[Visit, Depends(_visit)]


class ConsoleRoute(APIRoute):
    """Refuses forms from elsewhere, shows errors as pages, and sends every response with the same strict headers."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            request.state.secret = request.cookies.get(_COOKIE) or new_secret()
            try:
                if request.method == "POST":
                    await _check_form(request)
                response = await handle(request)
            except RequestValidationError as error:
                problems = "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
                response = await _refused(request, HandrailError("INVALID_INPUT", problems))
            except HandrailError as error:
                response = await _refused(request, error)
            if secret_of(request) != request.cookies.get(_COOKIE):
                # With no path, a cookie belongs to the folder that it was set in: the app's own prefix.
                is_secure = request.url.scheme == "https"
                response.set_cookie(_COOKIE, secret_of(request), path=None, secure=is_secure, httponly=True)
            response.headers.update({name: value for name, value in _HEADERS.items() if name not in response.headers})
            return response

        return guarded


def secret_of(request: Request) -> str:
    """What the browser's cookie holds. Setting `request.state.secret` replaces it."""
    secret: str = request.state.secret
    return secret


def render(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    page = templates.get_template(f"{template}.html").render(csrf=_csrf(request), here=_here(request), **values)
    return HTMLResponse(page, status)


def go_to(page: str) -> Response:
    """A redirect to one of the console's own pages. Anything else leads to its first."""
    return RedirectResponse(page if _OWN_PAGE.fullmatch(page) else "./", 303)


def _here(request: Request) -> str:
    page, query = request.scope["path"].rpartition("/")[2] or "./", request.scope["query_string"].decode("latin-1")
    return f"{page}?{query}" if query else page


def _as_customer(caller: Caller) -> Caller:
    can = caller.can - {"operate"} | {"read", "approve"} if caller.is_staff else caller.can
    return Caller(caller.principal, can, caller.agents)


def _csrf(request: Request) -> str:
    return hmac.new(secret_of(request).encode(), b"form", sha256).hexdigest()


async def _check_form(request: Request) -> None:
    # A neighbouring port or subdomain can plant a cookie, and so know the field's value. It cannot set this header.
    is_from_here = request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    given = str((await request.form(max_files=0)).get("csrf"))
    if not (is_from_here and hmac.compare_digest(given.encode(errors="replace"), _csrf(request).encode())):
        raise Refusal(403, "PERMISSION_DENIED", "this form is out of date or not the console's own; reload the page")


async def _refused(request: Request, error: HandrailError) -> Response:
    status, is_form = status_of(error), request.method == "POST"
    if status == 401 and not is_form:
        return go_to(address("sign-in", next=None if _here(request) == "./" else _here(request)))
    form = await request.form() if is_form else {}
    typed = [form[name] for name in ("text", "input", "packet") if form.get(name)]
    message = message_of(error, is_from_staff(request))
    response = render(request, "problem", status, message=message, typed=typed)
    response.headers.update((error.headers or {}) if isinstance(error, Refusal) else {})
    return response
