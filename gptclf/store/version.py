"""One version of a classifier. Each stage adds files to it, and none is ever changed."""

import socket
from dataclasses import dataclass

from gptclf.data.splits import Assignments
from gptclf.errors import InputError
from gptclf.gate.report import GateReport
from gptclf.hashing import hash_bytes
from gptclf.records.training import Prediction
from gptclf.store.files import Files
from gptclf.store.records import Manifest, Plan, Predictions


@dataclass(frozen=True)
class Version:
    folder: Files
    key: str
    name: str
    number: int

    def __str__(self) -> str:
        return f"{self.name} version {self.number}"

    @property
    def prepared(self) -> bool:
        return self.folder.exists(f"{self.key}/plan.json")

    @property
    def trained(self) -> bool:
        return self.folder.exists(f"{self.key}/classifier.json")

    def claim(self, plan: Plan, assignments: Assignments) -> bool:
        """False if another run has this number. The plan comes last, and completes the stage."""
        claimed = self.folder.create(f"{self.key}/rows.json", assignments.to_bytes())
        return claimed and self.folder.create(f"{self.key}/plan.json", plan.to_bytes())

    def plan(self) -> Plan:
        return self.folder.load(f"{self.key}/plan.json", Plan)

    def assignments(self) -> Assignments:
        return self.folder.load(f"{self.key}/rows.json", Assignments)

    def require_in_sight(self) -> None:
        """Of this node, which may not be the one that prepared it."""
        if not self.prepared:
            raise InputError(
                f"the node {socket.gethostname()} does not see the store {self.folder}: "
                "it must be on S3, or in a folder that every node has at that path"
            )

    def require_untrained(self) -> None:
        if self.trained:
            raise InputError(f"{self} is trained already and cannot change: prepare a new one")

    def add_artifact(self, manifest: Manifest, weights: bytes, predictions: bytes) -> None:
        self.folder.create(self._predictions_key(hash_bytes(predictions)), predictions)
        self.folder.create(self._weights_key(manifest), weights)
        if not self.folder.create(f"{self.key}/classifier.json", manifest.to_bytes()):
            self.require_untrained()

    def artifact_hash(self) -> str:
        if not self.trained:
            raise InputError(f"{self} is not trained: run `gptclf finetune {self.name}`")
        return hash_bytes(self.folder.read(f"{self.key}/classifier.json"))

    def manifest(self, artifact: str | None = None) -> Manifest:
        """With `artifact`, only if it has that hash."""
        return self.folder.load(f"{self.key}/classifier.json", Manifest, artifact)

    def weights(self, manifest: Manifest) -> bytes:
        return self.folder.read(self._weights_key(manifest), manifest.weights)

    def predictions(self, manifest: Manifest) -> list[Prediction]:
        if not (key := manifest.predictions):
            return []
        return self.folder.load(self._predictions_key(key), Predictions, key).rows

    def reports(self) -> list[int]:
        """Each run of the gate adds one."""
        return self.folder.numbers(f"{self.key}/gate")

    def add_report(self, report: GateReport, page: str) -> None:
        """Only the page holds users' texts. No hash covers it, so it can be deleted."""
        number = self.folder.append(f"{self.key}/gate", report.to_bytes())
        self.folder.create(self._page_key(number), page.encode())

    def report(self, number: int, expected_hash: str | None = None) -> GateReport:
        return self.folder.load(self._report_key(number), GateReport, expected_hash)

    def latest_report(self) -> GateReport | None:
        return self.report(numbers[-1]) if (numbers := self.reports()) else None

    def report_hash(self, number: int) -> str:
        return hash_bytes(self.folder.read(self._report_key(number)))

    def page(self, number: int) -> bytes:
        return self.folder.read(self._page_key(number))

    def latest_page(self) -> str:
        """Its path or URI."""
        return self.folder.location(self._page_key(self.reports()[-1]))

    def delete(self) -> None:
        """The plan goes first, and without it nothing sees the rest."""
        self.folder.delete(f"{self.key}/plan.json")
        self.folder.delete(self.key)

    def _page_key(self, number: int) -> str:
        return f"{self.key}/gate/{number}.html"

    def _report_key(self, number: int) -> str:
        return f"{self.key}/gate/{number}.json"

    def _predictions_key(self, key: str) -> str:
        return f"{self.key}/predictions-{key[:16]}.json"

    def _weights_key(self, manifest: Manifest) -> str:
        # Named by hash, so that an interrupted attempt cannot block the next one.
        return f"{self.key}/weights-{manifest.weights[:16]}.safetensors"
