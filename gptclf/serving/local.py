"""Runs the Serve application on an embedded Ray."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from gptclf.errors import GptclfError, InputError
from gptclf.pipeline.connect import connected
from gptclf.progress import Reporter
from gptclf.serving.access import KEYS_VARIABLE, Access, is_loopback, listen
from gptclf.serving.catalog import find_default_base
from gptclf.store.store import Store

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


@contextmanager
def serving(
    store: Store, host: str, port: int, args: dict[str, Any], reporter: Reporter
) -> Iterator[None]:
    """Enters once requests are being answered. `args` are those of a Serve config."""
    access = Access.of(args["api_key_hashes"], args["no_auth"])
    if not (access.hashes or access.no_auth or is_loopback(host)):
        raise InputError(
            f"others could reach {host}: set {KEYS_VARIABLE} or --api-key, or give --no-auth"
        )
    listen(host, port).close()
    find_default_base(store, args["base"])  # a mistake is best reported before Ray starts
    reporter.say("Starting an embedded Ray")
    direct = args["replicas"] == 1 and os.environ.get(_DIRECT) != "0"
    settings = _direct_ingress(port) if direct else {_DIRECT: "0"}
    with mock.patch.dict(os.environ, settings), connected(None, reporter):
        from ray import serve

        from gptclf.pipeline.resources import find_room
        from gptclf.serving.app import build

        resources = find_room(args["device"]).resources
        shares = {  # rounded down, so that together they fit
            f"{kind.lower()}s": math.floor(amount / args["replicas"] * 1000) / 1000
            for kind, amount in resources.items()
        }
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
