"""A gate report as files that CI can collect: JSON, a page, and JUnit XML."""

from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from gptclf.errors import InputError
from gptclf.progress import printable
from gptclf.records.gate import AnyReport, Difference, GateReport, SuiteResult

_NAMES = ("junit.xml", "report.json", "report.html")
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def clear_report(folder: Path) -> None:
    """Remove an earlier report before the gate runs, so that a crash leaves CI no pass to find."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _NAMES:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def write_report(folder: Path, report: AnyReport, page: str) -> Path:
    """Write the three files, and return the page's path."""
    contents = as_junit(report), report.model_dump_json(indent=1).encode(), page.encode()
    for name, content in zip(_NAMES, contents, strict=True):
        (folder / name).write_bytes(content)
    return folder / "report.html"


def as_junit(report: AnyReport) -> bytes:
    root = Element("testsuites", name=_legal(f"gptclf gate: {report.subject}"))
    decision = _case(SubElement(root, "testsuite", name="gate"), "gate", "decision")
    if not report.passed:
        _mark(decision, "failure", "; ".join(report.reasons))
    SubElement(decision, "system-out").text = _legal("\n".join(report.notes))
    routed = isinstance(report, GateReport) and report.on_forgetting == "route"
    if report.forgetting and report.serving:
        regressed = "skipped" if routed else "failure"
        _add(root, "forgetting", report.forgetting, {"regressed": regressed})
        strict = dict.fromkeys(("regressed", "changed", "improved"), "failure")
        _add_slices(root, report.forgetting, regressed)
        _add(root, "serving", report.serving, strict)
    if report.fitness:
        fitness = _case(SubElement(root, "testsuite", name="fitness"), "fitness", "question 3")
        if report.fitness.reasons:
            _mark(fitness, "failure", "; ".join(report.fitness.reasons))
    for group in (root, *root):
        group.set("tests", str(len(group.findall(".//testcase"))))
        for count, tag in _COUNTS.items():
            group.set(count, str(len(group.findall(f".//{tag}"))))
    ElementTree.indent(root)
    content: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return content + b"\n"


def _add(root: Element, question: str, result: SuiteResult, outcomes: dict[str, str]) -> None:
    if not result.categories:
        _case(SubElement(root, "testsuite", name=question), question, result.status)
    differences = {difference.id: difference for difference in result.differences}
    for name, category in result.categories.items():
        suite = SubElement(root, "testsuite", name=_legal(f"{question}.{name}"))
        for key in category.guarded + category.unguarded:
            case, found = _case(suite, f"{question}.{name}", key), differences.get(key)
            if found and (tag := (outcomes | {"errored": "error"}).get(found.verdict)):
                _mark(case, tag, f"{found.verdict}: {'; '.join(found.faults)}", _replies(found))
            elif found and found.within_noise:
                SubElement(case, "system-out").text = _legal(f"within noise\n{_replies(found)}")
            elif question == "forgetting" and key in category.unguarded:
                _mark(case, "skipped", "not covered: the base fails this case")


def _add_slices(root: Element, result: SuiteResult, outcome: str) -> None:
    if result.slices:
        suite = SubElement(root, "testsuite", name="forgetting.corpus")
        for name, own in result.slices.items():
            case = _case(suite, "forgetting.corpus", name)
            if own.failed:
                _mark(case, outcome, f"its loss rises by {own.rise:.1%}")


def _case(suite: Element, group: str, name: str) -> Element:
    return SubElement(suite, "testcase", classname=_legal(group), name=_legal(name))


def _mark(case: Element, tag: str, message: str, detail: str = "") -> None:
    SubElement(case, tag, message=_legal(message)).text = _legal(detail)


def _replies(case: Difference) -> str:
    return f"prompt:    {case.prompt}\nbase:      {case.baseline}\ncandidate: {case.candidate}"


def _legal(text: str) -> str:
    """XML cannot hold most control characters, even escaped."""
    return "\n".join(map(printable, text.split("\n")))
