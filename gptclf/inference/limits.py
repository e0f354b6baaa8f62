"""How much work a scheduler takes on. The server reads these before it imports torch."""

from dataclasses import dataclass

MAX_RUNNING = 16  # generations at once, if the KV pool has room for them; the others wait
# Beyond those, a request with nothing running may start one, so that no request can fill them all.
EXTRA_RUNNING = 4
DRAIN_SECONDS = 25  # to finish that work. Kubernetes kills a pod 30 s after SIGTERM


@dataclass(frozen=True)
class Limits:
    requests: int = 256  # for classification, as is the next
    texts: int = 4096
    generations: int = 64
