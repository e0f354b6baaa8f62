"""The command that exports a store's metrics."""

import re
from contextlib import suppress
from typing import Annotated

from typer import Option

from gptclf.cli import options
from gptclf.errors import InputError
from gptclf.progress import terminal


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
    import uvicorn

    from gptclf.access import Access, is_loopback, listen
    from gptclf.monitoring.exporter import build_exporter
    from gptclf.records.config import store_location
    from gptclf.store.files import files_at

    # No user name or password, because the open metrics show it.
    if url and not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?(/[^\s@?#]*)?", url):
        raise InputError("--url must be of the form http(s)://HOST[:PORT][/PATH]")
    location, access = str(files_at(store_location(store))), Access.of([], no_auth=False)
    named = "localhost" if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    own = f"http://{named}:{port}"
    with listen(host, port) as socket, suppress(KeyboardInterrupt):
        public = not is_loopback(socket.getsockname()[0])
        api = build_exporter(location, access, (url or own).rstrip("/"), public=public)
        terminal.say(f"Exporting {location} on {own}/metrics")
        config = uvicorn.Config(api, log_level="warning", ws="none", timeout_graceful_shutdown=3)
        uvicorn.Server(config).run([socket])
