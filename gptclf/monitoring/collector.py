"""The store's metrics, for the exporter and the server alike. A scrape never waits long."""

import threading
import time

from gptclf.monitoring.series import Sample, as_text
from gptclf.monitoring.survey import Survey

SECONDS_TO_WAIT = 0.4  # for a fresh survey, before the previous one is given
SECONDS_UNTIL_HUNG = 120  # a mount that hangs raises no error
SECONDS_COSTLY = 0.1  # of CPU time
_REST_FACTOR, _LONGEST_REST = 50, 60

_UNREADABLE = as_text([Sample("store_readable", 0)])


class StoreCollector:
    """A scrape starts a survey, unless one is under way. It gives text, which is slow to make."""

    def __init__(self, location: str, *, sparing: bool = False) -> None:
        """A `sparing` one rests after a costly survey, which keeps the GIL from requests."""
        self._sparing = sparing
        self._survey = Survey(location)
        self._info = as_text([Sample("store_info", 1, (location,))])
        self._text = _UNREADABLE
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._began = self._rested = 0.0

    def start_survey(self) -> threading.Thread:
        with self._starting:
            if not self._thread or not (self._thread.is_alive() or time.monotonic() < self._rested):
                self._began = time.monotonic()
                self._thread = threading.Thread(target=self._take, daemon=True)
                self._thread.start()
            return self._thread

    def scrape(self) -> bytes:
        thread = self.start_survey()
        thread.join(SECONDS_TO_WAIT)
        hung = thread.is_alive() and time.monotonic() - self._began > SECONDS_UNTIL_HUNG
        return self._info + (_UNREADABLE if hung else self._text)

    def _take(self) -> None:
        before = time.thread_time()
        samples, readable = self._survey.take()
        self._text = as_text([*samples, Sample("store_readable", readable)])
        if self._sparing and (cost := time.thread_time() - before) > SECONDS_COSTLY:
            self._rested = time.monotonic() + min(cost * _REST_FACTOR, _LONGEST_REST)
