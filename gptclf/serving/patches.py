"""Every use that a replica makes of Ray's internals, each with its reason."""

import sys
from typing import Any

from ray.experimental import internal_kv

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
