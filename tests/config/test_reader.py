import pytest

from kernelgate.config.matrix import Matrix
from kernelgate.config.reader import read
from kernelgate.errors import BadInput
from kernelgate.project import Project

GOOD = "version: 1\npython: [3.10, 3.12]\ntargets:\n  sm_70:\n    gpu: V100\n  cpu:\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.fixture
def load(tmp_path):
    def from_text(text):
        (tmp_path / "m.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(tmp_path / "m.yaml", Matrix)

    return from_text


def test_numbers_stay_as_written_and_names_imply_capabilities(load):
    matrix = load(GOOD)
    assert matrix.python == ("3.10", "3.12")
    assert {name: target.capability for name, target in matrix.targets.items()} == {
        "sm70": "7.0",
        "cpu": None,
    }


@pytest.mark.parametrize(
    "saved",
    [
        GOOD.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        "---\n" + GOOD.replace("sm_70", "7.0"),
        GOOD.replace("gpu: V100", "<<: {gpu: P100, capability: sm70}\n    gpu: V100"),
    ],
)
def test_other_ways_to_save_the_same_thing(load, saved):
    assert load(saved) == load(GOOD)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gpu:", "gup:", "m.yaml:5: targets.sm_70.gup: unknown key. Did you mean 'gpu'?"),
        ("python:", "Pythons:", "m.yaml:2: Pythons: unknown key. Did you mean 'python'?"),
        ("  cpu:", "    gpu: T4", "m.yaml:6: targets.sm_70.gpu: already set on line 5"),
        ("cpu:", "7.0:", "m.yaml:6: targets.7.0: the same target as 'sm_70'"),
        ("cpu:", "ampere:", "m.yaml:6: targets.ampere: needs a `capability`"),
        ("gpu: V100", "capability: 7.5", "m.yaml:5: targets.sm_70.capability: does not agree"),
        ("gpu: V100", "gate: cuda", "m.yaml:5: targets.sm_70.gate: no environment is called 'cuda'"),
        ("gpu: V100", "ptx: maybe", "m.yaml:5: targets.sm_70.ptx: Input should be a valid boolean"),
        ("3.10", "3.1", "m.yaml:2: python[0]: '3.1' is not a Python version"),
        ("[3.10, 3.12]", "3.12", "m.yaml:2: python: expected a list"),
        ("version: 1", "", "m.yaml:1: version: this key is required"),
        (
            "version: 1",
            "version: 1\npackages: [{path: ../x}]",
            "m.yaml:2: packages[0].path: '../x' is not a path",
        ),
        ("version: 1", "version:\xa01", "m.yaml:1: this line has a no-break space"),
        ("    gpu", "\tgpu", "m.yaml:5: not valid YAML"),
        (GOOD, "- a list", "m.yaml:1: expected keys and values"),
        (GOOD, "", "this key is required"),
    ],
)
def test_an_error_gives_file_line_key_and_a_suggestion(load, old, new, message):
    with pytest.raises(BadInput) as error:
        load(GOOD.replace(old, new))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "expands past the limit"),
        (f"a: [&a {'x' * 200_000}{', *a' * 13_000}]", "1 MiB of text"),
        (f"a: [&a {'x' * 200_000}{', {*a : 1}' * 10}]", "1 MiB of text"),
        ("a: &a [*a]", "expands past the limit"),
        ("a: &a {<<: *a}", "expands past the limit"),
        ("[" * 100_000, "nested deeper than 20"),
        ("#" * 300_000, "larger than 256 KiB"),
        ("gpu: caf\xe9".encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=["bomb", "long values", "long keys", "cycle", "merge cycle", "deep", "large", "encoding"],
)
def test_input_past_a_limit(load, text, message):
    with pytest.raises(BadInput, match=message):
        load(text)


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ("{kind: audit, targets: [sm_7O]}", "policy.yaml:3: gates.first.targets[0]: "),
        ("{kind: audit, targets: [sm75]}", "ci/matrix.yaml has no target 'sm75'. Did you mean 'sm70'?"),
        ("{kind: audti}", "Did you mean 'audit'?"),
        (
            "{kind: audit, target: [cpu]}",
            "policy.yaml:3: gates.first.target: unknown key. Did you mean 'targets'?",
        ),
    ],
)
def test_errors_in_a_policy(tmp_path, gate, message):
    (tmp_path / "ci").mkdir()
    (tmp_path / "ci/matrix.yaml").write_text(GOOD)
    (tmp_path / "ci/policy.yaml").write_text(
        f"version: 1\ngates:\n  first: {gate}\nchannels: {{a: {{targets: [7.0]}}}}"
    )
    with pytest.raises(BadInput) as error:
        _ = Project(tmp_path).policy
    assert message in str(error.value)
