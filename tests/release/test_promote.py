import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelgate.errors import CannotRun, Failed, KernelgateError
from kernelgate.evidence import store
from kernelgate.release import checksums
from kernelgate.release import promote as promotion
from kernelgate.release.promote import promote
from kernelgate.release.verify import check_folder, check_tag

CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "subprocess.Popen"}


def visible(staged):
    return [path.name for path in staged.project.releases.glob("[!.]*")]


def assert_whole(staged):
    """Any folder is a whole release, and any tag has its folder."""
    assert set(staged.tags()) <= set(visible(staged))
    for name in visible(staged):
        folder = staged.project.releases / name
        verdict = check_folder(folder, staged.project.policy)
        assert check_tag(staged.root, folder, verdict) == (name in staged.tags())


def undo(staged):
    shutil.rmtree(staged.project.releases)
    staged.git("tag", "--delete", *staged.tags())


def interrupted(work, step, fault):
    """Runs `work` in a child that meets `fault` just before its step-th write. False if it has none."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, 1, -signal.SIGKILL, -signal.SIGTERM)
        return code != 0
    steps = itertools.count(1)

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in CHANGES) and next(steps) == step:
            fault()

    try:
        sys.addaudithook(hook)
        work()
        os._exit(int(next(steps) > step))
    except (KernelgateError, OSError):
        os._exit(1)
    except BaseException:
        traceback.print_exc()
        os._exit(2)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_stable_makes_an_annotated_plain_tag_and_a_whole_folder(ready):
    folder, tagged = promote(ready.project, "stable")
    assert (tagged, ready.tags(), ready.git("cat-file", "-t", "v1.2.3")) == (True, ["v1.2.3"], "tag")
    assert {path.name for path in folder.iterdir()} == {
        *("dist", "evidence", "ci", "SHA256SUMS"),
        *("sbom.cdx.json", "verification.json", "report.md", "report.html"),
    }
    for wheel in ready.root.glob("dist/*/*/*.whl"):
        assert (folder / wheel.relative_to(ready.root)).read_bytes() == wheel.read_bytes()
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder, check=True)
    assert_whole(ready)


def test_another_channel_makes_no_plain_tag_and_releases_no_ungated_wheel(staged):
    staged.complete("cpu", "3.11")
    staged.build("cpu", "3.12")
    folder, _ = promote(staged.project, "rehearsal")
    assert staged.tags() == ["rehearsal-v1.2.3"]
    assert [wheel.parent.name for wheel in folder.rglob("*.whl")] == ["py3.11"]


def test_promotion_can_be_repeated_and_restores_a_lost_folder(ready):
    folder, _ = promote(ready.project, "stable")
    tag, files = ready.git("rev-parse", "v1.2.3"), checksums.digests(folder)
    assert promote(ready.project, "stable") == (folder, False)
    shutil.rmtree(folder)
    assert promote(ready.project, "stable") == (folder, False)
    assert (ready.git("rev-parse", "v1.2.3"), checksums.digests(folder)) == (tag, files)


@pytest.mark.parametrize("folder_kept", [True, False])
def test_a_tag_is_never_reused_for_other_wheels(ready, folder_kept):
    folder, _ = promote(ready.project, "stable")
    if not folder_kept:
        shutil.rmtree(folder)
    ready.complete("sm70", content="other")
    with pytest.raises(Failed, match="other wheels"):
        promote(ready.project, "stable")


def test_a_folder_in_the_way_is_set_aside(ready):
    (ready.project.releases / "v1.2.3").mkdir(parents=True)
    (ready.project.releases / "v1.2.3/mine.txt").write_text("keep me")
    promote(ready.project, "stable")
    assert [path.read_text() for path in ready.project.releases.glob(".set-aside/*/mine.txt")] == ["keep me"]
    assert_whole(ready)


def test_git_needs_no_user_name(ready, tmp_path):
    ready.git("config", "user.useConfigOnly", "true")
    bare = {
        name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "EMAIL", "XDG_"))
    }
    done = ready.run("promote", "stable", env=bare | {"HOME": str(tmp_path), "GIT_CONFIG_NOSYSTEM": "1"})
    assert done.returncode == 0, done.stderr
    assert ready.git("tag", "--list", "--format=%(taggername)") == "kernelgate"


def test_when_git_refuses_the_tag_no_folder_is_left(ready):
    (ready.root / ".git/refs/tags/v1.2.3.lock").touch()
    with pytest.raises(CannotRun, match=r"v1\.2\.3\.lock"):
        promote(ready.project, "stable")
    assert not list(ready.project.releases.iterdir())


@pytest.mark.parametrize("victim", ["dist/sm70/*/*.whl", ".gitignore"])
def test_a_file_that_changes_after_the_verdict_stops_the_release(ready, monkeypatch, victim):
    decide = promotion.decide

    def decide_then_change(*arguments):
        verdict = decide(*arguments)
        with next(ready.root.glob(victim)).open("a") as file:
            file.write("changed")
        return verdict

    monkeypatch.setattr(promotion, "decide", decide_then_change)
    with pytest.raises(Failed, match="changed"):
        promote(ready.project, "stable")
    assert (ready.tags(), visible(ready)) == ([], [])


def test_several_at_once_make_one_release(ready):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: ready.run("promote", "stable"), range(3)))
    assert [run.returncode for run in runs] == [0, 0, 0]
    assert sum("Already tagged" in run.stdout for run in runs) == 2
    assert_whole(ready)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("fault", [kill, no_space])
def test_a_fault_before_any_write_leaves_no_half_made_release(staged, fault):
    staged.change_policy(gates={"tests": {"kind": "tests"}})
    staged.complete("cpu")
    project = staged.project
    for step in itertools.count(1):
        if not interrupted(lambda: promote(project, "rehearsal"), step, fault):
            break
        assert_whole(staged)
        promote(project, "rehearsal")
        assert [path.name for path in project.releases.iterdir()] == staged.tags() == ["rehearsal-v1.2.3"]
        undo(staged)
    assert step > 25


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("fault", [kill, no_space])
def test_a_fault_while_evidence_is_saved_damages_none(staged, fault):
    staged.complete("cpu")
    project = staged.project
    for step in itertools.count(1):
        evidence = staged.evidence("cpu", "tests")
        if not interrupted(lambda: store.save(project, evidence), step, fault):  # noqa: B023
            break
        assert staged.verdict("rehearsal").passed
    assert step > 8


def test_a_write_that_is_cut_short_says_so_and_leaves_nothing(ready):
    """The kernel refuses writes past this size, in the middle of a file, as it does on a full disk."""
    done = ready.run(
        "promote", "stable", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096,) * 2)
    )
    assert (done.returncode, ready.tags(), list(ready.project.releases.iterdir())) == (3, [], [])
    assert "Cannot write the release" in done.stderr
    assert ready.run("promote", "stable").returncode == 0
