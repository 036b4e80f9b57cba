import pytest

from kernelgate.config.policy import Policy
from kernelgate.config.reader import read
from kernelgate.errors import BadInput

POLICY = "version: 1\ngates:\n  tests: {kind: tests}\nchannels:\n  stable: {targets: [sm70]}\n"


def load(tmp_path, text):
    (tmp_path / "policy.yaml").write_bytes(text.encode())
    return read(tmp_path / "policy.yaml", Policy)


def test_the_digest_follows_the_meaning_and_not_the_spelling(tmp_path):
    digest = load(tmp_path, POLICY).digest
    respelt = "\ufeff# A comment\n" + POLICY.replace("sm70", "7.0")
    assert load(tmp_path, respelt.replace("\n", "\r\n")).digest == digest
    assert load(tmp_path, POLICY.replace("kind: tests", "kind: tests, may_skip: ['*']")).digest != digest


def test_stable_cannot_opt_out_of_signatures(tmp_path):
    assert load(tmp_path, POLICY).needs_signatures("stable")
    with pytest.raises(BadInput, match="always signed"):
        load(tmp_path, POLICY.replace("[sm70]", "[sm70], signed: false"))


@pytest.mark.parametrize("old", ["stable:", "tests:"])
@pytest.mark.parametrize("name", ["../up", "-rf", "a b", "$(x)"])
def test_names_that_would_not_be_safe_in_a_path_or_a_command_are_refused(tmp_path, old, name):
    with pytest.raises(BadInput, match="letters, digits"):
        load(tmp_path, POLICY.replace(old, f"'{name}':"))
