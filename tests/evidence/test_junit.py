from junitparser import Error, Failure, JUnitXml

from kernelgate.evidence.records import Check


def read_suite(staged, checks):
    staged.build("cpu")
    path = staged.gate("cpu", "tests", result={"checks": checks})
    (suite,) = JUnitXml.fromfile(str(path.with_suffix(".xml")))
    return suite


def test_each_check_is_a_test_case_and_its_text_stays_text(staged):
    outcomes = ("pass", "fail", "inconclusive")
    suite = read_suite(
        staged, [Check(name=f"<{it}>", outcome=it, reason='"]]>&\x1b\uffff') for it in outcomes]
    )
    assert (suite.tests, suite.failures, suite.errors, suite.skipped) == (3, 1, 1, 0)
    assert [(case.name, [type(result) for result in case.result]) for case in suite] == [
        ("<pass>", []),
        ("<fail>", [Failure]),
        ("<inconclusive>", [Error]),
    ]
    assert list(suite)[1].result[0].message == '"]]>&\\x1b\ufffd'


def test_a_gate_that_checked_nothing_is_an_error(staged):
    assert read_suite(staged, []).errors == 1
