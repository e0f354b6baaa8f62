"""The pages that alerts lead to."""

from html import escape
from urllib.parse import quote

from gptclf.errors import DamagedError
from gptclf.http_errors import ApiError
from gptclf.monitoring.listing import list_store
from gptclf.monitoring.versions import newest_gated
from gptclf.store.store import Store


def index_page(location: str) -> bytes:
    names = Store.open(location, patient=False).folder.names("classifiers")
    links = (f'<li><a href="reports/{quote(n, errors="replace")}">{escape(n)}</a>' for n in names)
    page = f"<!doctype html><title>gptclf</title><h1>Newest reports</h1><ul>{''.join(links)}</ul>"
    return page.encode(errors="backslashreplace")


def report_page(location: str, name: str) -> bytes:
    """Of the report that the gate's metrics come from."""
    version = newest_gated(list_store(location, name).store, name)
    if version is None:
        raise ApiError(404, f"No version of {name} has reached the gate in {location}")
    try:
        return version.page(version.reports()[-1])
    except DamagedError as error:  # a page may be deleted
        raise ApiError(404, f"{error}. The JSON file beside it is the report") from None
