"""The exporter's routes: the store's metrics for anyone, and its reports for those with a key."""

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gptclf.access import KEYS_VARIABLE, Access, is_loopback
from gptclf.config import check_name
from gptclf.errors import GptclfError, InputError
from gptclf.http_errors import ApiError
from gptclf.monitoring.collector import StoreCollector
from gptclf.monitoring.pages import index_page, report_page
from gptclf.monitoring.series import Sample, as_text

# Whoever wrote a page to the store, it runs no script here, and no cache keeps its texts.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; sandbox",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="gptclf"'}


def build_exporter(location: str, access: Access, url: str) -> FastAPI:
    """`url` is where a browser reaches it, which alerts pass on."""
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

    async def admit(request: Request) -> None:
        refusal = access.refusal(request, basic=True)
        if refusal and access.hashes:
            raise ApiError(401, "Give an API key as the password, with any user name")
        # By the Host header too: a web page can point a name of its own at loopback.
        if refusal or not (access.hashes or is_loopback(request.url.hostname or "")):
            raise ApiError(403, f"Reports hold texts, so beyond loopback they need {KEYS_VARIABLE}")

    @api.get("/health")
    async def health() -> dict[str, str]:
        """Whatever the store's state, which a restart would not mend."""
        return {"status": "ok"}

    @api.get("/metrics")
    def metrics() -> Response:
        return Response(collector.scrape() + info, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @api.get("/reports", dependencies=[Depends(admit)])
    def reports() -> Response:
        return HTMLResponse(index_page(location), headers=_HEADERS)

    @api.get("/reports/{name}", dependencies=[Depends(admit)])
    def report(name: str) -> Response:
        try:
            check_name(name)
        except InputError as error:
            raise ApiError(404, str(error)) from None
        return HTMLResponse(report_page(location, name), headers=_HEADERS)

    return api
