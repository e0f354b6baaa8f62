"""Every use of Ray's internals, each with the reason why the public API will not do.

They are the reason for requiring one minor version of Ray. Check each of them on an upgrade.
"""

import json
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import node, ray_constants, state, worker
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup


def imported_for_loopback() -> bool:
    """Ray decides on import whether a node may stay on 127.0.0.1, and has no call that tells."""
    return not ray_constants.ENABLE_RAY_CLUSTER


def init_on_loopback(**options: Any) -> None:
    """Start a Ray that contacts nothing outside this machine.

    Even with the dashboard off, Ray starts its API server, which asks cloud metadata addresses
    which cloud this is. No setting prevents that, and the node's address has no public argument.
    """
    start_api_server = node.Node.start_api_server
    node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", **options)
    finally:
        node.Node.start_api_server = start_api_server  # type: ignore[method-assign]


@contextmanager
def keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` always installs its own, which would report a stopped run as a crash."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)


@contextmanager
def keeping_stdout_clean() -> Iterator[None]:
    """Ray prints a node's warnings to stdout, among our rows or JSON, whatever `ray.init` is told.

    They go to stderr instead, except the one about a wait for a node, which gptclf reports itself.
    """
    printer = worker.print_to_stdstream

    def print_to_stderr(data: dict[str, Any], ignore_prefix: bool) -> None:
        lines = [line for line in data["lines"] if "infeasible resource requests" not in line]
        printer(data | {"lines": lines, "is_err": True}, ignore_prefix)

    worker.print_to_stdstream = print_to_stderr
    try:
        yield
    finally:
        worker.print_to_stdstream = printer


def free_resources_per_node() -> list[dict[str, float]]:
    """`ray.available_resources` gives only their sum, and a worker must fit on one node."""
    return list(state.available_resources_per_node().values())


def autoscaler_can_place(request: PlacementGroup) -> bool | None:
    """Tell whether nodes may be added for a pending placement group, or None if Ray does not say.

    To the public API, a request is infeasible whenever no node fits it yet, whether one is
    launching or none ever can. Only the reports behind `ray status` tell those apart.
    """
    gcs = worker.global_worker.gcs_client  # type: ignore[attr-defined]
    report = GetClusterStatusReply.FromString(gcs.get_cluster_status()).autoscaling_state
    if report.autoscaler_state_version:  # Version 2 lists the requests that it cannot meet.
        refused = report.infeasible_gang_resource_requests
        return not any(one.details.startswith(request.id.hex()) for one in refused)
    # Version 1 lists only nodes. It also watches a cluster that has no autoscaler, where it
    # names a node type after each node.
    status = gcs.internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS.encode())
    if not (nodes := json.loads(status or "{}").get("autoscaler_report")):
        return None
    if any(f"node_{one['NodeID']}" in nodes["active_nodes"] for one in ray.nodes()):
        return False
    return True if nodes["pending_launches"] or nodes["pending_nodes"] else None


def data_parallel_trainer(train: Callable[[], None], **options: Any) -> Any:
    """Make a Ray Train trainer that leaves the process group to `train`.

    The public `TorchTrainer` listens on every interface, even for one worker on a laptop. Two
    callbacks have no setting and are left out: each starts a process that is of no use here, and
    the cleaner holds up the end of training by a minute where Ray has no dashboard.
    """
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            unused = ("PlacementGroupCleanerCallback", "DatasetsCallback")
            callbacks = super()._create_default_callbacks()
            return [one for one in callbacks if type(one).__name__ not in unused]

    return Trainer(train, **options)


def is_train_worker_death(error: BaseException) -> bool:
    """Ray Train reports a dead worker beside workers' own errors, and exports no class for it."""
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

    return isinstance(error, WorkerHealthCheckFailedError)


def is_train_startup_failure(error: BaseException) -> bool:
    """Ray Train exports no class that tells workers that did not start from a bug of its own."""
    from ray.train.v2._internal import exceptions

    failures = exceptions.WorkerGroupStartupTimeoutError, exceptions.WorkerGroupStartupFailedError
    return isinstance(error, failures)


@contextmanager
def quiet_ray_data() -> Iterator[None]:
    """Ray Data logs to the terminal whatever level `ray.init` was given. Its log file stays."""
    handlers = logging.getLogger("ray.data").handlers
    levels = {one: one.level for one in handlers if type(one).__name__ != "SessionFileHandler"}
    try:
        for handler in levels:
            handler.setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`ray_remote_args`")  # the only way to max_restarts
            yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)


def quiet_job_client() -> None:
    """These modules set their own log levels, and would report each step of an upload."""
    for module in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
        logging.getLogger(module).disabled = True


_REPLICA_MODULE = "ray.serve._private.replica"


class RayKeyValueStore:
    """Ray's own key-value store, through which replicas share their metrics.

    The public way is a named actor. That is one more process to start, and it would have to
    outlive every replica and node, and still be removed with the application.
    """

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace

    def put(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(key, value, namespace=self.namespace)

    def delete(self, key: str) -> None:
        internal_kv._internal_kv_del(key, namespace=self.namespace)

    def read_all(self) -> dict[str, bytes]:
        keys = internal_kv._internal_kv_list("", namespace=self.namespace)
        found = {key: internal_kv._internal_kv_get(key, namespace=self.namespace) for key in keys}
        return {key.decode(): value for key, value in found.items() if value}


def keep_replica_on_loopback() -> None:
    """Once a replica is built, Ray Serve opens a gRPC port on every interface, with no setting."""
    replica: Any = sys.modules[_REPLICA_MODULE]
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def let_replica_reuse_its_port() -> None:
    """Set SO_REUSEPORT, as Serve's proxy does, or old connections block a restart for a minute."""
    replica: Any = sys.modules[_REPLICA_MODULE]
    start = replica.start_asgi_http_server
    replica.start_asgi_http_server = lambda *given, **named: start(
        *given, **named | {"enable_so_reuseport": True}
    )
