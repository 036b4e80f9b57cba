"""A gate's checks as JUnit XML. An inconclusive check is an error, since CI tools count a skip as success."""

import re
from xml.etree.ElementTree import Element, SubElement, tostring

from kernelgate.evidence.records import Check, Evidence

NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
ELEMENTS = {"fail": "failure", "inconclusive": "error"}


def junit_xml(evidence: Evidence) -> bytes:
    result = evidence.result
    checks = result.checks or (Check(name=evidence.gate, outcome="inconclusive", reason=result.reason),)
    name = f"{evidence.target}.{evidence.variant.label.replace('.', '')}.{evidence.gate}"
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name=name,
        tests=str(len(checks)),
        failures=str(sum(check.outcome == "fail" for check in checks)),
        errors=str(sum(check.outcome == "inconclusive" for check in checks)),
        skipped="0",
        timestamp=evidence.started.isoformat(timespec="seconds"),
        time=f"{(evidence.finished - evidence.started).total_seconds():.3f}",
    )
    for check in checks:
        case = SubElement(suite, "testcase", classname=name, name=check.name)
        if check.outcome == "pass":
            SubElement(case, "system-out").text = check.reason
        else:
            SubElement(case, ELEMENTS[check.outcome], message=check.reason, type=check.outcome)
    return NOT_XML.sub("\ufffd", tostring(root, encoding="unicode")).encode()
