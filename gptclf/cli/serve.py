"""The commands that run until they are stopped: the server and the exporter."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from gptclf.cli import options
from gptclf.cli.options import open_store
from gptclf.progress import terminal


def serve(
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    host: Annotated[str, Option(help="Any but loopback needs a key, or --no-auth.")] = "127.0.0.1",
    base: Annotated[
        str | None,
        Option(
            metavar="ID[@REVISION]|DIR",
            help="The default generator. By default, the classifiers' base.",
        ),
    ] = None,
    api_key: Annotated[
        list[str] | None,
        Option(help="Repeatable. $GPTCLF_API_KEY is safer, since others can list a command line."),
    ] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Answer anyone who can connect.")] = False,
    replicas: Annotated[int, Option(min=1, help="They divide the cores and the GPUs.")] = 1,
    max_queue: Annotated[
        int | None, Option(min=1, help="Waiting requests, past which the answer is 429.")
    ] = None,
    kv_cache_gb: Annotated[
        float | None,
        Option(
            min=0.1,
            help="For each replica. By default, half of the free memory.",
        ),
    ] = None,
    replay_seconds: Annotated[
        float | None, Option(min=1, help="Between runs of the suite. By default, 900.")
    ] = None,
    review_log: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep novel and doubtful texts there, in NAME.csv, to label."),
    ] = None,
    device: options.WantedDevice = None,
    precision: options.Lowest = "int8",
    store: options.Store = None,
) -> None:
    """Serve the live classifiers beside the untouched base, until Ctrl-C."""
    from gptclf.access import hash_keys
    from gptclf.serving.local import serving

    args: dict[str, object] = {
        "base": base,
        "device": device or "auto",
        "precision": precision,
        "replicas": replicas,
        "api_key_hashes": hash_keys(api_key or []),
        "no_auth": no_auth,
    }
    tuning = {"max_queue": max_queue, "kv_cache_gb": kv_cache_gb, "replay_seconds": replay_seconds}
    args |= {key: value for key, value in tuning.items() if value}
    opened = open_store(store, create=base is not None)
    if review_log:
        args["review_log"] = str(review_log.expanduser().absolute())
    # The first signal ends the block, which starts the drain. A second one interrupts that.
    with serving(opened, host, port, args, terminal), suppress(KeyboardInterrupt):
        while True:
            time.sleep(3600)


def exporter(
    port: Annotated[int, Option(min=1, max=65535)] = 9108,
    host: Annotated[
        str, Option(help="Beyond loopback, metrics are open and reports need $GPTCLF_API_KEY.")
    ] = "127.0.0.1",
    url: Annotated[
        str | None,
        Option(
            envvar="GPTCLF_EXPORTER_URL",
            help="Where a browser reaches it, for the links in alerts. By default, host and port.",
        ),
    ] = None,
    store: options.Store = None,
) -> None:
    """Give Prometheus the gate's results and the jobs' state from the store, until Ctrl-C."""
    from gptclf.monitoring.exporter import run_exporter

    with suppress(KeyboardInterrupt):
        run_exporter(store, host, port, url, terminal)
