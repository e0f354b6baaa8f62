"""The Ray Serve application. Router and engine share a replica: a hop costs as much as a text."""

import logging
import os
import sys
import threading
import time
from typing import Any

from fastapi import FastAPI
from pydantic import Field
from ray import serve

from gptclf.config import Device, store_location
from gptclf.model.device import choose_device, describe_device
from gptclf.pipeline import janitor
from gptclf.pipeline.resources import use_threads
from gptclf.schema import Schema
from gptclf.serving.api import build_api
from gptclf.serving.catalog import Catalog, Source, find_default_base
from gptclf.serving.router import Router
from gptclf.store.store import Store

SECONDS_BETWEEN_REFRESHES = 1.0

logger = logging.getLogger("ray.serve")


class ServeConfig(Schema):
    store: str | None = None
    base: str | None = None
    device: Device = "auto"
    cpus: int = Field(default=2, gt=0)  # for each replica
    gpus: float = Field(default=0, ge=0, le=1)


class Replica:
    def __init__(self, config: ServeConfig, store: Store, base: Source) -> None:
        if janitor.TAG in os.environ:
            _keep_replica_on_loopback()
        use_threads(config.cpus)
        device = choose_device(config.device, strict=True)
        self.catalog = Catalog(store, base, device)
        self.device = describe_device(device)
        logger.info("Serving on %s", self.device)
        threading.Thread(target=self._follow_store, name="catalog", daemon=True).start()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_api(Router(self.catalog))

    async def status(self) -> tuple[str, str, dict[str, int], dict[str, str]]:
        catalog = self.catalog
        return self.device, catalog.default_base, catalog.versions(), catalog.refused

    def _follow_store(self) -> None:
        while True:
            time.sleep(SECONDS_BETWEEN_REFRESHES)
            try:
                self.catalog.refresh()
            except Exception:  # what is loaded goes on serving
                logger.exception("Cannot read the store")


def _keep_replica_on_loopback() -> None:
    """Once a replica is built, Ray Serve opens a gRPC port on every interface, with no setting."""
    replica: Any = sys.modules["ray.serve._private.replica"]
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def build(args: dict[str, Any]) -> serve.Application:
    """The application builder that a Serve config names."""
    config = ServeConfig.checked(args, "the application's args")
    store = Store.open(store_location(config.store))
    deployment = serve.deployment(
        name="gptclf",
        ray_actor_options={"num_cpus": config.cpus, "num_gpus": config.gpus},
        max_ongoing_requests=256,  # the scheduler batches only what reaches it
        max_queued_requests=1024,
        max_constructor_retry_count=1,
        logging_config={"enable_access_log": False},
    )(serve.ingress()(Replica))
    return deployment.bind(config, store, find_default_base(store, config.base))
