"""One replica: its HTTP routes, and its checks in the background. It needs no Ray."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric
from starlette.exceptions import HTTPException

from gptclf import __version__
from gptclf.access import Access, ApiError, Guard
from gptclf.errors import GptclfError
from gptclf.gate.baseline import shipped_baselines
from gptclf.gate.questions import Examiner
from gptclf.gate.suite import Suite, load_suite, stored_suite
from gptclf.inference.engine import Engine
from gptclf.inference.limits import Limits
from gptclf.inference.scheduler import Scheduler
from gptclf.monitoring.collector import StoreCollector
from gptclf.records.gate import Baseline
from gptclf.serving.catalog import Catalog, Trial
from gptclf.serving.endpoint import Endpoint
from gptclf.serving.metrics import KeyValueStore, ReplicaMetrics, gauge
from gptclf.serving.openapi import PAGE_HEADERS, docs_page, document_routes
from gptclf.serving.protocols import classification, error_response, explanation, openai
from gptclf.serving.review import ReviewLog
from gptclf.serving.router import Call, Router

ROUTES = (*classification.ROUTES, *explanation.ROUTES, *openai.ROUTES)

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
        review: ReviewLog | None = None,
    ) -> None:
        self.catalog = catalog
        self.router = Router(catalog, limits, review)
        self.replay = SuiteReplayer(catalog, self.router.scheduler, seconds_between_replays)
        self.replicas = ReplicaMetrics(shared, replica, catalog, self._metrics)
        self.collector = StoreCollector(str(catalog.store), sparing=True)
        self.api = _build_api(self, access)

    def start_background_tasks(self) -> None:
        """Each has a thread, so that a store that hangs holds up nothing else."""
        self.collector.start_survey()
        tasks = [self.catalog.refresh, self.router.named.review, self.replay.run_due]
        tasks += [self.replicas.post, *([log.flush] if (log := self.router.review) else [])]
        for task in tasks:
            threading.Thread(target=_every_second, args=[task], daemon=True).start()

    def _metrics(self) -> list[Metric]:
        counted = list(self.router.traffic.registry.collect())
        depths = self.router.scheduler.depths()
        labels = (sample.labels for family in counted for sample in family.samples)
        seen = {(own["route"], own["classifier"]) for own in labels if "route" in own}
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
        pools = gauge("kv_cache_bytes", "Used, cached for reuse, and the budget.", "base", "state")
        for base, engine in self.catalog.generators().items():
            pool = engine.runner.pool
            sizes = {"used": pool.used_bytes, "cached": pool.cached_bytes, "budget": pool.budget}
            for state, size in sizes.items():
                pools.add_metric([base, state], size)
        return [*counted, queue, refused, bases, differing, times, pools, *self._version_metrics()]

    def _version_metrics(self) -> list[Metric]:
        in_use = self.catalog.roles()
        roles = gauge("version_role", "1 for what it serves as.", "classifier", "version", "role")
        for role, served in in_use:
            roles.add_metric([served.name, str(served.version), role], 1)
        text = "1 if the shadow or the canary could not be loaded."
        refused = gauge("candidate_refused", text, "classifier", "version")
        for name, trial in self.catalog.trials.items():
            refused.add_metric([name, str(trial.candidate.version)], trial.served is None)
        loaded = [served for _, served in in_use] + self.router.named.loaded()
        return [roles, refused, *self.router.drift.collect(loaded)]


@dataclass(frozen=True)
class ReplayResult:
    differing: int  # cases
    at: float  # seconds since the epoch


class SuiteReplayer:
    """Runs the suite on each served base, at the start and then periodically. Requests go first."""

    def __init__(self, catalog: Catalog, scheduler: Scheduler, seconds_between: float) -> None:
        self.catalog = catalog
        self.scheduler = scheduler
        self.seconds_between = seconds_between
        # Kept, so that it goes on when the store is out of reach.
        self._baselines: WeakKeyDictionary[Engine, tuple[Suite, Baseline]] = WeakKeyDictionary()
        self._tried: WeakKeyDictionary[Engine, float] = WeakKeyDictionary()
        self._results: WeakKeyDictionary[Engine, ReplayResult] = WeakKeyDictionary()

    def results(self) -> dict[str, ReplayResult]:
        """Return the last result by base id. A base that has no baseline has no result."""
        bases = self.catalog.generators().items()
        return {base: found for base, engine in bases if (found := self._results.get(engine))}

    def run_due(self) -> None:
        for base, engine in self.catalog.generators().items():
            tried = self._tried.get(engine)
            if tried is None or time.monotonic() - tried >= self.seconds_between:
                try:
                    self._replay(base, engine)
                except (GptclfError, OSError) as error:
                    logger.warning("Cannot replay the suite on %s: %s", base, error)
                finally:
                    self._tried[engine] = time.monotonic()

    def _replay(self, base: str, engine: Engine) -> None:
        if engine not in self._baselines:
            self._baselines[engine] = self._find_baseline(engine)
        suite, baseline = self._baselines[engine]
        examiner = Examiner(engine, suite, baseline)
        replies = examiner.replies_as_served()
        for reply in replies:  # each replay reads its prompts anew, and evicts nobody's prefix
            reply.cache_scope = None
        futures = self.scheduler.generate(engine, replies, background=True)
        for reply, future in zip(replies, futures, strict=True):
            if error := future.exception():
                reply.error = type(error).__name__
        differing = len(examiner.judge_as_served(replies).differences)
        self._results[engine] = ReplayResult(differing, time.time())
        if differing:
            logger.error("%s departs from its baseline in %d cases", base, differing)

    def _find_baseline(self, engine: Engine) -> tuple[Suite, Baseline]:
        store = self.catalog.store
        for served in self.catalog.classifiers.values():
            if served.generator is engine:
                plan = store.version(served.name, served.version).plan()
                return stored_suite(store, plan.suite), store.baseline(plan.baseline)
        for baseline in shipped_baselines():
            if baseline.base.hash == engine.base.hash:  # it has every case that is replayed
                return load_suite(), baseline
        for baseline in store.baselines():
            if baseline.base.hash == engine.base.hash:
                built_in = load_suite()
                suites = [built_in, *(built_in.widened(chat=chat) for chat in (False, True))]
                same = next((suite for suite in suites if suite.hash == baseline.suite), None)
                return same or stored_suite(store, baseline.suite), baseline
        raise GptclfError("it has no baseline. `gptclf baseline` records one")


def _build_api(server: Server, access: Access) -> FastAPI:
    # With no `openapi_url`, FastAPI adds none of its own pages, which load scripts from elsewhere.
    api = FastAPI(title="gptclf", version=__version__, openapi_url=None, redirect_slashes=False)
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

    @api.get("/info", dependencies=[Depends(admit)])
    async def info(model: str | None = None) -> dict[str, object]:
        """Describe a classifier, as text-embeddings-inference does."""
        return await classification.info(router, model)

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
            "candidates": {name: _describe(trial) for name, trial in catalog.trials.items()},
            "refused": catalog.refused,
            "replayed": server.replay.results(),
        }

    @api.get("/metrics", dependencies=[Depends(admit)], response_class=Response)
    def metrics() -> Response:  # not async: it waits for the store, so it gets a thread
        text = server.collector.scrape() + generate_latest(server.replicas)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @api.get("/openapi.json", include_in_schema=False)
    def document() -> Response:
        return JSONResponse(api.openapi())

    @api.get("/docs", include_in_schema=False)
    def docs() -> Response:
        return HTMLResponse(docs_page(api.openapi()), headers=PAGE_HEADERS)

    document_routes(api.openapi(), ROUTES)
    return api


async def _refuse(request: Request, error: ApiError | HTTPException) -> Response:
    if isinstance(error, HTTPException):  # no such route, or not with that method
        error = ApiError(error.status_code, error.detail)
    return error_response(request.scope["path"], error)


def _describe(trial: Trial) -> dict[str, object]:
    candidate = trial.candidate
    role = {"role": candidate.role, "percent": candidate.percent}
    return {"version": candidate.version, **role, "refused": trial.refusal}


def _model(base: str) -> dict[str, object]:
    return {"id": base, "object": "model", "created": 0, "owned_by": "gptclf"}


def _every_second(task: Callable[[], None]) -> None:
    while True:
        try:
            task()
        except Exception:  # what is loaded goes on serving
            logger.exception("%s failed", task.__qualname__)
        time.sleep(1)
