"""One replica: its parts, put together behind the HTTP routes. It needs no Ray."""

import logging
import threading
import time
from collections.abc import Callable

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric
from starlette.exceptions import HTTPException

from gptclf import __version__
from gptclf.access import Access, ApiError, Guard
from gptclf.inference.scheduler import Limits
from gptclf.monitoring.collector import StoreCollector
from gptclf.serving.catalog import Catalog
from gptclf.serving.endpoint import Endpoint
from gptclf.serving.metrics import KeyValueStore, ReplicaMetrics, gauge
from gptclf.serving.openapi import PAGE_HEADERS, docs_page, document_routes
from gptclf.serving.protocols import classification, error_response, openai
from gptclf.serving.replay import SuiteReplayer
from gptclf.serving.router import Call, Router

ROUTES = (*classification.ROUTES, *openai.ROUTES)

logger = logging.getLogger("ray.serve")


class Server:
    def __init__(
        self,
        catalog: Catalog,
        access: Access,
        limits: Limits,
        seconds_between_replays: float,
        shared: KeyValueStore,
        replica: str,
    ) -> None:
        self.catalog = catalog
        self.router = Router(catalog, limits)
        self.replay = SuiteReplayer(catalog, self.router.scheduler, seconds_between_replays)
        self.replicas = ReplicaMetrics(shared, replica, catalog, self._metrics)
        self.collector = StoreCollector(str(catalog.store), sparing=True)
        self.api = _build_api(self, access)

    def start_background_tasks(self) -> None:
        """Each has a thread, so that a store that hangs holds up nothing else."""
        self.collector.start_survey()
        for task in (self.catalog.refresh, self.replay.run_due, self.replicas.post):
            threading.Thread(target=_every_second, args=[task], daemon=True).start()

    def _metrics(self) -> list[Metric]:
        counted = list(self.router.traffic.registry.collect())
        depths = self.router.scheduler.depths()
        seen = {(s.labels["route"], s.labels["classifier"]) for f in counted for s in f.samples}
        queue = gauge("queue_depth", "Texts or generations in hand.", "route", "classifier")
        for tag in seen | depths.keys():
            queue.add_metric(tag, depths[tag])
        refused = gauge("load_refused", "1 if the live version could not be loaded.", "classifier")
        for name in self.catalog.classifiers.keys() | self.catalog.refused.keys():
            refused.add_metric([name], name in self.catalog.refused)
        bases = gauge("served_base", "1 for the base that it is served on.", "classifier", "base")
        for name, served in self.catalog.classifiers.items():
            bases.add_metric([name, served.base.id], 1)
        differing = gauge("replay_differing_cases", "From the baseline, as served.", "base")
        times = gauge("replay_timestamp_seconds", "When the suite last ran here.", "base")
        for base, result in self.replay.results().items():
            differing.add_metric([base], result.differing)
            times.add_metric([base], result.at)
        return [*counted, queue, refused, bases, differing, times]


def _build_api(server: Server, access: Access) -> FastAPI:
    api = FastAPI(
        title="gptclf", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False
    )
    catalog, router = server.catalog, server.router
    for route in ROUTES:
        api.add_route(route.path, Endpoint(route, router, access), ["POST"])  # type: ignore[arg-type]

    api.exception_handler(ApiError)(_refuse)
    api.exception_handler(HTTPException)(_refuse)
    api.add_middleware(Guard, check=access.cross_site_refusal, refuse=_refuse)

    async def admit(request: Request) -> None:
        if refusal := access.refusal(request):
            raise refusal

    @api.get("/v1/models", dependencies=[Depends(admit)])
    async def bases() -> dict[str, object]:
        return {"object": "list", "data": [_model(base) for base in catalog.generators()]}

    @api.get("/v1/models/{name:path}", dependencies=[Depends(admit)])
    async def base(name: str) -> dict[str, object]:
        router.generator(Call(""), name)
        return _model(name or catalog.default_base)

    @api.get("/health")
    async def health(request: Request) -> dict[str, object]:
        """It needs no key, and without one says only that the models are loaded."""
        if access.refusal(request):
            return {"status": "ok"}
        return {
            "status": "ok",
            "base": catalog.default_base,
            "classifiers": catalog.versions(),
            "precisions": {name: own.precision for name, own in catalog.classifiers.items()},
            "refused": catalog.refused,
            "replayed": server.replay.results(),
        }

    @api.get("/metrics", dependencies=[Depends(admit)], response_class=Response)
    def metrics() -> Response:  # not async: it waits for the store, so it gets a thread
        text = server.collector.scrape() + generate_latest(server.replicas)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @api.get("/docs", include_in_schema=False)
    def docs() -> Response:
        return HTMLResponse(docs_page(api.openapi()), headers=PAGE_HEADERS)

    document_routes(api.openapi(), ROUTES)
    return api


async def _refuse(request: Request, error: ApiError | HTTPException) -> Response:
    if isinstance(error, HTTPException):  # no such route, or not with that method
        error = ApiError(error.status_code, error.detail)
    return error_response(request.scope["path"], error)


def _model(base: str) -> dict[str, object]:
    return {"id": base, "object": "model", "created": 0, "owned_by": "gptclf"}


def _every_second(task: Callable[[], None]) -> None:
    while True:
        try:
            task()
        except Exception:  # what is loaded goes on serving
            logger.exception("%s failed", task.__qualname__)
        time.sleep(1)
