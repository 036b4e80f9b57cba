import shutil
import subprocess

import pytest

from kernelgate.config.variants import Variant
from kernelgate.errors import CannotRun
from kernelgate.release.previous import earlier_build
from kernelgate.release.promote import promote
from kernelgate.verdict.history import Release

VARIANT = Variant("cpu", "3.11")


@pytest.fixture
def released(staged):
    """1.0 is tagged, and 1.1 is built and has passed without meeting it."""
    staged.change_policy(gates={"screen": {"kind": "screen", "cases": "a:b"}})
    staged.complete("cpu", version="1.0")
    promote(staged.project, "rehearsal")
    staged.commit()
    staged.complete("cpu", version="1.1")
    return staged


def move_to_clone(staged, option, *folders):
    clone = staged.root.with_name("clone")
    staged.git("clone", "--quiet", *option.split(), staged.root.as_uri(), str(clone))
    for name in folders:
        shutil.copytree(staged.root / name, clone / name)
    staged.root = clone


@pytest.mark.parametrize("option", ["--depth=1", "--no-tags", "--no-tags --origin=upstream"])
def test_a_clone_that_may_lack_tags_blocks_until_its_fix_is_run(released, option):
    move_to_clone(released, option, "dist", "evidence")
    with pytest.raises(CannotRun, match="may not know the last release"):
        earlier_build(released.project, VARIANT)
    (blocker,) = released.verdict("rehearsal").blockers
    subprocess.run(blocker.split("`")[1], shell=True, cwd=released.root, check=True)
    assert not released.verdict("rehearsal").blockers
    assert "was not compared with the last release" in released.reasons("rehearsal")


def test_a_shallow_clone_goes_by_the_folders_and_says_so(released):
    move_to_clone(released, "--depth=1", "dist", "evidence", "releases")
    earlier = earlier_build(released.project, VARIANT)
    assert earlier.wheels == released.root / "releases/rehearsal-v1.0/dist/cpu/py3.11"
    assert "rehearsal-v1.0, but this clone is shallow" in earlier.note
    assert "was not compared with the last release" in released.reasons("rehearsal")


def test_a_shallow_clone_is_enough_where_no_gate_compares(staged):
    staged.complete("cpu")
    move_to_clone(staged, "--depth=1", "dist", "evidence")
    assert staged.verdict("rehearsal").passed


def test_the_cell_says_that_the_release_lacked_this_python(released):
    released.build("cpu", "3.12", version="1.1")
    note = earlier_build(released.project, Variant("cpu", "3.12")).note
    assert note == "not compared with rehearsal-v1.0, which has no wheels for py3.12"
    released.gate("cpu", "screen", python="3.12", result={"notes": [note]})
    (cell,) = released.verdict("rehearsal").rows[-1].cells
    assert (cell.state, cell.notes) == ("pass", (note,))


@pytest.mark.parametrize(
    ("tag", "python", "serves"),
    [
        ("py3-none", "3.13", True),
        ("cp311-abi3", "3.13", True),
        ("cp311-abi3", "3.10", False),
        ("cp311-cp311", "3.13", False),
    ],
)
def test_wheels_of_another_python_serve_if_they_run_there(tag, python, serves):
    release = Release("v1.0", {f"dist/cpu/py3.11/demo-1.0-{tag}-linux_x86_64.whl": "digest"})
    assert release.digests(Variant("cpu", python)) == ("digest" if serves else "")


def test_another_spelling_of_a_released_version_is_not_tagged(released):
    released.complete("cpu", version="1.0.0")
    assert "rehearsal-v1.0 is already tagged at another commit" in released.reasons("rehearsal")
