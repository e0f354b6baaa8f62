"""The exporter serves a store's metrics to anyone, and its reports to those with a key."""

import re
from functools import partial
from html import escape
from urllib.parse import quote, urlsplit

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gptclf.access import KEYS_VARIABLE, Access, ApiError, Guard, is_loopback, listen
from gptclf.errors import DamagedError, GptclfError, InputError
from gptclf.monitoring.collector import StoreCollector, list_store
from gptclf.monitoring.series import Sample, as_text, newest_gated
from gptclf.progress import Reporter
from gptclf.records.config import check_name, store_location
from gptclf.store.files import files_at
from gptclf.store.store import Store

# Whoever wrote a page to the store, it runs no script here, and no cache keeps its texts.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; sandbox",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="gptclf"'}
# It has no user name or password, because the open metrics show it.
_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?(/[^\s@?#]*)?")


def run_exporter(
    store: str | None, host: str, port: int, url: str | None, reporter: Reporter
) -> None:
    if url and not _URL.fullmatch(url):
        raise InputError("--url must be of the form http(s)://HOST[:PORT][/PATH]")
    location, access = str(files_at(store_location(store))), Access.of([], no_auth=False)
    name = "localhost" if host in ("", "0.0.0.0", "::") else host
    own_url = f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"
    with listen(host, port) as socket:
        public = not is_loopback(socket.getsockname()[0])
        api = build_exporter(location, access, (url or own_url).rstrip("/"), public=public)
        reporter.say(f"Exporting {location} on {own_url}/metrics")
        config = uvicorn.Config(api, log_level="warning", ws="none", timeout_graceful_shutdown=3)
        uvicorn.Server(config).run([socket])


def build_exporter(location: str, access: Access, url: str, *, public: bool = False) -> FastAPI:
    """Build the routes. `url` is where a browser reaches them, which alerts pass on.

    A `public` exporter listens beyond loopback, so its metrics are open under any host name.
    """
    api = FastAPI(openapi_url=None, redirect_slashes=False)
    collector = StoreCollector(location)
    collector.start_survey()
    info = as_text([Sample("exporter_info", 1, (url,))])

    @api.exception_handler(ApiError)
    @api.exception_handler(GptclfError)
    @api.exception_handler(OSError)
    async def refuse(request: Request, error: Exception) -> Response:
        status = error.status if isinstance(error, ApiError) else 503
        message = f"{error}\n".encode(errors="backslashreplace")
        return PlainTextResponse(message, status, _HEADERS | (_CHALLENGE if status == 401 else {}))

    if not public:
        check = partial(access.cross_site_refusal, alias=urlsplit(url).hostname)
        api.add_middleware(Guard, check=check, refuse=refuse)

    async def admit(request: Request) -> None:
        # With no alias: a proxy that has the name in `url` may be open to the whole network.
        if not access.refusal(request, basic=True):
            return
        if access.hashes:
            raise ApiError(401, "Give an API key as the password, with any user name")
        raise ApiError(403, f"Reports hold texts, so beyond loopback they need {KEYS_VARIABLE}")

    @api.get("/health")
    async def health() -> dict[str, str]:
        """It ignores the store's state, which a restart would not mend."""
        return {"status": "ok"}

    @api.get("/metrics")
    def metrics() -> Response:
        return Response(collector.scrape() + info, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @api.get("/reports", dependencies=[Depends(admit)])
    def reports() -> Response:
        return HTMLResponse(_index_page(location), headers=_HEADERS)

    @api.get("/reports/{name}", dependencies=[Depends(admit)])
    def report(name: str) -> Response:
        return HTMLResponse(_report_page(location, name), headers=_HEADERS)

    return api


def _index_page(location: str) -> bytes:
    names = Store.open(location, patient=False).folder.names("classifiers")
    links = (f'<li><a href="reports/{quote(n, errors="replace")}">{escape(n)}</a>' for n in names)
    page = f"<!doctype html><title>gptclf</title><h1>Newest reports</h1><ul>{''.join(links)}</ul>"
    return page.encode(errors="backslashreplace")


def _report_page(location: str, name: str) -> bytes:
    """Return the page of the report that the gate's metrics come from."""
    try:
        check_name(name)
    except InputError as error:
        raise ApiError(404, str(error)) from None
    version = newest_gated(list_store(location, name).store, name)
    if version is None:
        raise ApiError(404, f"No version of {name} has reached the gate in {location}")
    try:
        return version.page(version.reports()[-1])
    except DamagedError as error:  # a page may be deleted
        raise ApiError(404, f"{error}. The JSON file beside it is the report") from None
