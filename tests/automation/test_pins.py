from contextlib import nullcontext
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kernelgate.automation import pins, starter_files
from kernelgate.errors import Failed

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.parametrize("python", pins.PYTHONS)
def test_an_adopter_gets_a_hashed_pin_for_everything_that_kernelgate_needs(staged, python):
    text = starter_files.files(staged.project)["ci/dependencies.txt"]
    assert "://" not in text
    pinned = {}
    for line in text.replace("\\\n", "").splitlines():
        if not line.startswith("#"):
            written, *hashes = line.split("--hash=sha256:")
            assert hashes
            pin = Requirement(written)
            if pin.marker is None or pin.marker.evaluate({"python_version": python}):
                pinned[pin.name] = str(pin.specifier).removeprefix("==")
    for wanted in map(Requirement, pins.requirements(REPOSITORY / "pyproject.toml")):
        version = pinned.get(canonicalize_name(wanted.name))
        assert version and version in wanted.specifier, f"{wanted}: run `python -m {pins.__name__}`"


@pytest.mark.parametrize(
    ("line", "exact"),
    [
        ("kernelgate==0.2.0  # a comment", True),
        (f"kernelgate == 0.2.0 \\\n  --hash=sha256:{'a' * 64}", True),
        (f"git+https://example.org/kernelgate@{'a' * 40}", True),
        (f"kernelgate @ https://example.org/kernelgate.whl#sha256={'a' * 64}", True),
        (".", True),
        ("vendor/kernelgate-0.2.0-py3-none-any.whl", True),
        ("kernelgate @ file:///home/me/kernelgate", True),
        ("kernelgate", False),
        ("kernelgate>=0.2  # ==0.2.0", False),
        ("kernelgate==0.*", False),
        ("kernelgate; python_version == '3.12'", False),
        ("git+https://example.org/kernelgate@main", False),
        ("kernelgate @ https://example.org/kernelgate.whl", False),
    ],
)
def test_what_the_workflows_install_cannot_change_without_a_commit(staged, line, exact):
    (staged.root / "ci/requirements.txt").write_text(f"# Ours\n\n{line}\n", "utf-8-sig", newline="\r\n")
    with nullcontext() if exact else pytest.raises(Failed, match="can change without a commit"):
        starter_files.require_exact_pins(staged.project)
