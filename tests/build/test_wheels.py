import os
import shutil
import subprocess
import zipfile

import pytest

from kernelgate.build.compile.backend import INSIDE, fixed_path
from kernelgate.build.record import wheel_digests
from kernelgate.config.variants import LockId
from kernelgate.files import cache_dir
from kernelgate.sandbox.engines import ENGINES
from kernelgate.sandbox.environments import locked_environment
from tests.extensions import LINK, NVCC, PYTHON, Extension

HOST = ("--engine", "host")


def read(extension, target, name):
    (wheel,) = extension.dist(target).glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(name).decode()


@pytest.mark.needs("docker")
def test_two_clones_give_the_same_cuda_wheel_in_docker_and_on_the_host(tmp_path):
    first = Extension.scripted(tmp_path / "first")
    first.run("build", "sm70", "--engine", "docker", "--verify")
    subprocess.run(["git", "clone", "-q", first.root, tmp_path / "a second, clone"], umask=0o077, check=True)
    second = Extension(tmp_path / "a second, clone")
    second.run("build", "7.0", *HOST, umask=0o077)

    one, other = first.record("sm70"), second.record("sm70")
    assert one["wheels"] == other["wheels"] == wheel_digests(second.dist("sm70"))
    assert (one["engine"], one["verified"], other["engine"], other["verified"]) == (
        "docker",
        True,
        "host",
        False,
    )
    assert "docker/Dockerfile" in one["locks"]


def test_a_gcc_that_does_not_look_in_its_own_environment_finds_its_headers(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/gcc").symlink_to(shutil.which("gcc"))
    (tmp_path / "include").mkdir()
    (tmp_path / "include/from_conda.h").write_text("found")
    (tmp_path / "include/stddef.h").write_text("#error This hides the compiler's own")
    preprocessed = subprocess.check_output(
        ["bash", INSIDE / "compiler", "gcc", "-E", "-"],
        input=b"#include <stddef.h>\n#include <from_conda.h>",
        env=os.environ | {"KERNELGATE_PREFIX": str(tmp_path)},
    )
    assert b"\nfound\n" in preprocessed


def test_that_kernel_differs_between_builds_without_our_nvcc_flags(tmp_path):
    extension = Extension.scripted(tmp_path, '"$KERNELGATE_PREFIX"/bin/' + NVCC + LINK)
    output = extension.run("build", "sm70", *HOST, "--verify", expect=1)
    assert "tiny/libtiny.so: section ." in output
    assert not extension.dist("sm70").exists()


@pytest.mark.needs("docker", "podman", "apptainer", "nix")
def test_every_engine_gives_the_same_pure_wheel(pure):
    extension = pure()
    digests = []
    for engine in ENGINES:
        assert "up to date" not in extension.run("build", "cpu", "--engine", engine)
        assert extension.record("cpu")["engine"] == engine
        digests.append(extension.record("cpu")["wheels"])
    assert digests == [digests[0]] * len(ENGINES)


@pytest.mark.parametrize("leak", ["date +%F", "umask", "echo $MAX_JOBS"])
def test_verify_varies(pure, leak):
    extension = pure(f'{leak} >"$OUT/leak"')
    output = extension.run("build", "cpu", *HOST, "--verify", env=os.environ | {"MAX_JOBS": "2"}, expect=1)
    assert "tiny/leak: from byte" in output


def test_an_unchanged_wheel_is_reused_for_a_new_commit(pure):
    extension = pure('date +%N >"$OUT/moment"')
    extension.run("build", "cpu", *HOST)
    before = extension.record("cpu")
    commit = extension.commit({"ci/policy.yaml": "", "ignored.tmp": ""})
    extension.run("build", "cpu", *HOST)
    assert extension.record("cpu") == before | {"commit": commit}


def test_an_edit_is_rebuilt_and_recorded_as_dirty_and_unverified(pure):
    extension = pure()
    extension.run("build", "cpu", *HOST, "--verify")
    extension.write({"build.sh": 'echo edited >"$OUT/data"'})
    extension.run("build", "cpu", *HOST)
    assert read(extension, "cpu", "tiny/data") == "edited\n"
    assert (extension.record("cpu")["dirty"], extension.record("cpu")["verified"]) == (True, False)


def test_a_wheel_that_was_touched_is_not_reused(pure):
    extension = pure()
    extension.run("build", "cpu", *HOST)
    before = extension.record("cpu")["wheels"]
    next(extension.dist("cpu").glob("*.whl")).write_bytes(b"something else")
    extension.run("build", "cpu", *HOST)
    assert wheel_digests(extension.dist("cpu")) == before


def test_a_failed_build_shows_its_output_and_keeps_the_earlier_one(pure):
    extension = pure()
    extension.run("build", "cpu", *HOST)
    before = extension.record("cpu")
    extension.commit({"build.sh": "echo 'it broke' >&2; false"})
    assert "it broke" in extension.run("build", "cpu", *HOST, expect=1)
    assert extension.record("cpu") == before


@pytest.mark.needs("docker")
def test_sources_are_read_only_in_a_container_unless_the_matrix_says_otherwise(pure):
    script = 'echo 1 >version.txt; cp version.txt "$OUT"'
    assert "writes_sources: true" in pure(script).run("build", "cpu", "--engine", "docker", expect=1)
    allowed = pure(script, name="allowed", writes_sources=True)
    allowed.run("build", "cpu", "--engine", "docker")
    assert not (allowed.root / "version.txt").exists()


def test_auto_uses_the_host_where_there_is_no_engine_and_says_so(pure, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    no_engine = os.environ | {"PATH": str(tmp_path / "bin")}
    extension = pure()
    assert "runs on the host (docker is not installed" in extension.run("build", "cpu", env=no_engine)
    assert extension.record("cpu")["engine"] == "host"
    assert "--engine host" in extension.run("build", "cpu", "--engine", "podman", env=no_engine, expect=3)


@pytest.mark.parametrize("arguments", [["sm80"], ["cpu", "--python", "3.1"], ["cpu", "--engine", "lxc"]])
def test_a_wrong_argument_lists_the_choices(pure, arguments):
    assert "Choose from" in pure().run("build", *arguments, expect=2)


def test_builds_at_once_do_not_mix(pure):
    one = pure('sleep 1; cp build.sh "$OUT" # one', name="one")
    other = pure('sleep 1; cp build.sh "$OUT" # other', name="other")
    processes = [extension.start("build", "cpu", *HOST) for extension in (one, one, other)]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0], outputs
    for extension in (one, other):
        assert read(extension, "cpu", "tiny/build.sh").endswith(extension.root.name)
        assert wheel_digests(extension.dist("cpu")) == extension.record("cpu")["wheels"]
        assert list(extension.dist("cpu").parent.iterdir()) == [extension.dist("cpu")]


@pytest.mark.parametrize("full", ["dist", "workspace", "scratch"])
@pytest.mark.needs("namespaces")
def test_a_full_disk_is_named_and_leaves_no_build(tmp_path, bare_lock, full):
    script = 'head -c 2M /dev/urandom >"$OUT/noise"'
    settings = {"package": {"pure": True}, "bare": bare_lock, "targets": {"full": {"capability": "7.0"}}}
    extension = Extension.scripted(tmp_path, script, **settings)
    extension.run("build", "full", *HOST)  # installs the environment, while there is room
    workspace = fixed_path(
        "full", locked_environment(extension.project, LockId("build", PYTHON), ENGINES["host"])
    )
    full = {"dist": "dist", "workspace": workspace, "scratch": cache_dir() / "scratch"}[full]
    small = f'rm -r dist; mkdir -p {full}; mount -t tmpfs -o size=1m none {full}; "$@"; s=$?; ls -AR dist; exit $s'
    before = ["unshare", "--map-root-user", "--mount", "sh", "-c", small, "sh"]
    output = extension.run("build", "full", *HOST, before=before, expect=3)
    assert "The disk filled up" in output
    assert "build.json" not in output.partition("KERNELGATE_CACHE")[2]
    assert ".whl" not in output.partition("KERNELGATE_CACHE")[2]
