"""The Ray Serve application. Router and engine share a replica: a hop costs as much as a text."""

import gc
import logging
import os
from pathlib import Path
from typing import Any, Self

from fastapi import FastAPI
from pydantic import Field, model_validator
from ray import serve

from gptclf.access import Access
from gptclf.choices import DEFAULT_BASE, Device, Precision
from gptclf.cluster import patches, reaper
from gptclf.errors import InputError
from gptclf.inference.limits import DRAIN_SECONDS, MAX_RUNNING, Limits
from gptclf.process import configure_worker
from gptclf.records import Schema
from gptclf.records.config import store_location
from gptclf.serving.default_base import find_default_base
from gptclf.store.store import Store

logger = logging.getLogger("ray.serve")


class ServeConfig(Schema):
    store: str | None = None
    base: str | None = None
    start_empty: bool = False  # before any job has run. Otherwise a mistyped store is an error
    device: Device = "auto"
    precision: Precision = "int8"  # the lowest to use
    replicas: int = Field(default=1, gt=0)
    max_replicas: int | None = None  # autoscale between `replicas` and this
    cpus: float = Field(default=2, gt=0)  # for each replica, as are the next two
    gpus: float = Field(default=0, ge=0, le=1)
    max_queue: int = Field(default=Limits.requests, gt=0)
    kv_cache_gb: float | None = Field(default=None, ge=0.1)  # by default, half of the free memory
    replay_seconds: float = Field(default=900, gt=0)
    review_log: str | None = None  # a folder for the novel and doubtful texts. None keeps no text
    api_key_hashes: list[str] = Field(default_factory=list)  # SHA-256, in hex
    no_auth: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_replicas is not None and self.max_replicas < self.replicas:
            raise ValueError("max_replicas cannot be less than replicas")
        if self.review_log and not Path(self.review_log).is_absolute():
            raise ValueError("review_log must be a folder's full path")
        if self.device == "cuda" and not self.gpus:
            raise ValueError("the device 'cuda' needs gpus above 0, so that Ray assigns a GPU")
        return self

    @property
    def kv_budget(self) -> int | None:
        return int(self.kv_cache_gb * 1e9) if self.kv_cache_gb else None

    @property
    def replica_device(self) -> Device:
        """Ray shows every GPU to an actor that asked for none, and gives them to others too."""
        return self.device if self.gpus else "cpu"


class Replica:
    def __init__(self, config: ServeConfig, store: Store, base: str) -> None:
        # Imported here, so that only replicas hold torch.
        from gptclf.backends import choose_device, describe_device
        from gptclf.serving.catalog import Catalog
        from gptclf.serving.endpoint import InFlight
        from gptclf.serving.review import ReviewLog
        from gptclf.serving.server import Server

        if reaper.TAG in os.environ:
            patches.keep_replica_on_loopback()
            patches.let_replica_reuse_its_port()
        configure_worker(int(config.cpus))
        device = choose_device(config.replica_device, strict=True)
        context = serve.get_replica_context()
        self.server = Server(
            # Found here: what another node downloaded is not on this one.
            Catalog(
                store, find_default_base(store, base), device, config.precision, config.kv_budget
            ),
            Access.of(config.api_key_hashes, config.no_auth),
            Limits(config.max_queue, generations=min(config.max_queue, Limits.generations)),
            config.replay_seconds,
            patches.RayKeyValueStore(f"gptclf/{context.app_name}"),
            context.replica_id.unique_id,
            ReviewLog(Path(config.review_log)) if config.review_log else None,
        )
        self.in_flight = InFlight()
        self.server.api.add_middleware(self.in_flight.middleware)
        self.device = describe_device(device)
        logger.info("Serving on %s", self.device)
        gc.freeze()  # or each full collection would walk all of torch, with requests waiting
        self.server.start_background_tasks()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self.server.api

    async def status(self) -> tuple[str, str, list[str], dict[str, str]]:
        catalog = self.server.catalog
        served = [
            f"{own.name} ({'' if role == 'live' else f'{role}, '}version {own.version}, "
            f"{own.precision})"
            for role, own in catalog.roles()
        ]
        refused = catalog.refused | {
            f"{name}@{trial.candidate.version}": trial.refusal
            for name, trial in catalog.trials.items()
            if trial.refusal
        }
        return self.device, catalog.default_base, served, refused

    async def drain(self) -> bool:
        return self.in_flight.drain()


def _default_base(config: ServeConfig, store: Store) -> str:
    """Settled once, so that a replica which starts later generates with the same one."""
    if config.base:
        return config.base
    try:
        return find_default_base(store, None)[0]
    except InputError:
        if config.start_empty:
            return DEFAULT_BASE
        raise InputError(f"{store} holds no classifier: run one, or set start_empty") from None


def _scaling(config: ServeConfig) -> dict[str, Any]:
    if config.max_replicas is None:
        return {"num_replicas": config.replicas}
    bounds = {"min_replicas": config.replicas, "max_replicas": config.max_replicas}
    # One full batch in flight on each replica. Ray's default of 2 would leave batches empty.
    return {"autoscaling_config": bounds | {"target_ongoing_requests": MAX_RUNNING}}


def build(args: dict[str, Any]) -> serve.Application:
    """The application builder that a Serve config names."""
    config = ServeConfig.checked(args, "the application's args")
    store = Store.open(store_location(config.store), create=config.start_empty)
    deployment = serve.deployment(
        name="gptclf",
        **_scaling(config),
        ray_actor_options={"num_cpus": config.cpus, "num_gpus": config.gpus},
        # Above the scheduler's limits, so that the replica refuses, in the protocol's own shape.
        max_ongoing_requests=config.max_queue + 4096,
        max_queued_requests=4096,  # which wait only while no replica is up
        backpressure_config={"status_code": 429, "retry_after_s": 5},
        health_check_period_s=2,  # how soon a dead replica is noticed
        graceful_shutdown_timeout_s=DRAIN_SECONDS,  # when Serve replaces or removes a replica
        max_constructor_retry_count=1,
        logging_config={"enable_access_log": False},
    )(serve.ingress()(Replica))
    return deployment.bind(config, store, _default_base(config, store))
