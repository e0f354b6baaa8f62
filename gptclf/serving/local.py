"""Runs the Serve application on a private Ray."""

import asyncio
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from gptclf.access import KEYS_VARIABLE, Access, is_loopback, listen
from gptclf.choices import Device
from gptclf.cluster.connect import connected
from gptclf.errors import GptclfError, InputError
from gptclf.inference.limits import DRAIN_SECONDS
from gptclf.progress import Reporter
from gptclf.serving.default_base import find_default_base
from gptclf.store.store import Store

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle

_DIRECT = "RAY_SERVE_ENABLE_DIRECT_INGRESS"


def _direct_ingress(port: int) -> dict[str, str]:
    """Ray Serve then lets the replica listen itself. The hop through its proxy costs 4 ms."""
    return {
        _DIRECT: "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(port),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(port + 1),
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
        "RAY_SERVE_PORT_QUARANTINE_S": "0",  # a restarted replica needs the same port at once
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    }


def replica_resources(
    total: Mapping[str, float], replicas: int, device: Device, reporter: Reporter
) -> dict[str, float]:
    """Divide Ray's cores and GPUs among the replicas, each of which runs on one GPU at most."""

    def share(amount: float, among: int) -> float:
        return math.floor(amount / among * 1000) / 1000  # rounded down, so that together they fit

    cpus, gpus = share(total["CPU"], replicas), int(total.get("GPU", 0))
    if device == "cuda" and not gpus:
        raise InputError("the device 'cuda' was asked for, but CUDA is not available")
    if device == "cpu" or not gpus:
        return {"cpus": cpus, "gpus": 0}
    on_each_gpu = math.ceil(replicas / gpus)
    # Ray fills one GPU before it starts on the next.
    if (used := math.ceil(replicas / on_each_gpu)) < gpus:
        reporter.say(f"Using {used} of {gpus} GPUs. --replicas {on_each_gpu * gpus} would use all")
    return {"cpus": cpus, "gpus": share(1, on_each_gpu)}


@contextmanager
def serving(
    store: Store, host: str, port: int, args: dict[str, Any], reporter: Reporter
) -> Iterator[None]:
    """Serve for as long as the block runs, and then finish the requests in flight.

    `args` are those of a Serve config. Ray Serve's settings stay in this process's environment.
    """
    access = Access.of(args["api_key_hashes"], args["no_auth"])
    if not (access.hashes or access.no_auth or is_loopback(host)):
        raise InputError(
            f"others could reach {host}: set {KEYS_VARIABLE} or --api-key, or give --no-auth"
        )
    listen(host, port).close()
    find_default_base(store, args["base"])  # a mistake is best reported before Ray starts
    reporter.say("Starting a private Ray")
    direct = args["replicas"] == 1 and os.environ.get(_DIRECT) != "0"
    os.environ.update(_direct_ingress(port) if direct else {_DIRECT: "0"})
    with connected(None, reporter):
        import ray
        from ray import serve

        from gptclf.serving.app import build

        total = ray.cluster_resources()
        shares = replica_resources(total, args["replicas"], args["device"], reporter)
        application = build(args | shares | {"store": str(store)})
        logging.getLogger("ray.serve").disabled = True  # the driver's; replicas log to files
        proxy = {"host": host, "port": 0 if direct else port}
        serve.start(http_options=proxy, logging_config={"enable_access_log": False})
        try:
            handle = serve.run(application, name="gptclf")
        except RuntimeError:  # the deployment's status has the traceback, which ends in the cause
            status = serve.status().applications["gptclf"].deployments["gptclf"]
            cause = status.message.strip().splitlines()[-1]
            raise GptclfError(f"the server could not start: {cause}") from None
        used, generator, served, refused = handle.status.remote().result()
        for name, why in refused.items():
            reporter.say(f"Not serving {name}: {why}")
        reporter.say(f"Base {generator} on {used}. Classifiers: {', '.join(served) or 'none yet'}")
        reporter.say(f"Serving on http://{host}:{port}")
        yield
        reporter.say(f"Stopping: requests in flight have {DRAIN_SECONDS} s. Ctrl-C ends them now")
        try:
            asyncio.run(asyncio.wait_for(_drain(handle), DRAIN_SECONDS))
        except TimeoutError:
            reporter.say("Cutting off the requests that have not finished")


async def _drain(handle: DeploymentHandle[Any]) -> None:
    """Ask the replicas until all have drained, which also reaches one that starts meanwhile.

    Serve's own ways do not do: `serve.shutdown` kills the proxy first, and during `serve.delete`
    the proxy answers 404, and a replica that listens itself goes on taking requests.
    """
    from ray.serve.exceptions import DeploymentUnavailableError

    with suppress(DeploymentUnavailableError):  # no replica is up, so none has a request
        # A replica that has died gives an exception in place of its answer.
        while False in await handle.broadcast("drain").results_async(return_exceptions=True):
            await asyncio.sleep(0.1)
