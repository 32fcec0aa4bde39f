"""A verdict as JUnit XML: a test case for each task, or for each adapter of a fleet."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from adapterctl.evaluation.fleet import Fleet
from adapterctl.evaluation.verdicts import TaskVerdict, Verdict
from adapterctl.reports import wording
from adapterctl.reports.wording import printable

START = '<?xml version="1.0" encoding="UTF-8"?>\n<testsuites name="adapterctl gate"'

# An open question fails the job too, so it must not show as skipped.
_TAGS = {"refuse": "failure", "inconclusive": "error", "error": "error"}
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(result: Verdict | Fleet) -> str:
    root = Element("testsuites", name="adapterctl gate")
    _add_fleet(root, result) if isinstance(result, Fleet) else _add_verdict(root, result)
    for element in (root, *root):
        element.attrib |= {n: str(len(list(element.iter(tag)))) for n, tag in _COUNTS.items()}
    ElementTree.indent(root)
    return f"{START.splitlines()[0]}\n{ElementTree.tostring(root, 'unicode')}\n"


def _add_fleet(root: Element, fleet: Fleet) -> None:
    suite = SubElement(root, "testsuite", name=(name := printable(fleet.suite)))
    for adapter in fleet.adapters:
        case = SubElement(suite, "testcase", classname=name, name=printable(adapter.reference))
        if adapter.verdict != "pass":
            message = printable(" ".join(adapter.reasons))
            SubElement(case, _TAGS[adapter.verdict], message=message, type=adapter.verdict)


def _add_verdict(root: Element, verdict: Verdict) -> None:
    for baseline, tasks in wording.comparisons(verdict):
        name = printable(f"{verdict.candidate} against {baseline}")
        suite = SubElement(root, "testsuite", name=name)
        if tasks is verdict.tasks:
            case = SubElement(suite, "testcase", classname=name, name="differs from its base")
            if verdict.idle:
                SubElement(case, "failure", message=wording.IDLE, type="refuse")
        for task in tasks:
            case = SubElement(suite, "testcase", classname=name, name=printable(task.name))
            _describe(case, task, baseline)


def _describe(case: Element, task: TaskVerdict, baseline: str) -> None:
    if task.verdict is None:
        SubElement(case, "skipped", message="It has no margin, and is only reported.")
    elif task.verdict != "pass":
        message = wording.reason(task, baseline, printable)
        fault = SubElement(case, _TAGS[task.verdict], message=message, type=task.verdict)
        worst = wording.worst_table(task, printable) if task.worst else []
        fault.text = "\n".join([message, *map("\t".join, worst)])
    figures = zip(*wording.task_table([task], printable), strict=True)
    SubElement(case, "system-out").text = "\n".join(
        f"{n}: {value}" for n, value in figures if value
    )
