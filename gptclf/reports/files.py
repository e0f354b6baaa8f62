"""A report in all its forms, in a folder that CI can collect."""

from pathlib import Path

from gptclf.errors import InputError
from gptclf.gate.report import AnyReport
from gptclf.reports.junit import as_junit

_NAMES = ("junit.xml", "report.json", "report.html")


def clear_report(folder: Path) -> None:
    """Before the gate runs, so that a crash cannot leave an earlier pass for CI to find."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _NAMES:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def write_report(folder: Path, report: AnyReport, page: str) -> Path:
    """Gives the page's path."""
    contents = as_junit(report), report.model_dump_json(indent=1).encode(), page.encode()
    for name, content in zip(_NAMES, contents, strict=True):
        (folder / name).write_bytes(content)
    return folder / "report.html"
