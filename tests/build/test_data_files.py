"""The data files that setuptools ships only because git lists them."""

import os
import subprocess
import sys
import tarfile
from zipfile import ZipFile

import pytest

from kernelgate.build.compile.backend import INSIDE
from kernelgate.build.wheel.naming import LABELLER

BUILD = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
ANSWER = "import make_wheel as it; it.asks_git_for_files() and it.answer_for_git(it.Path({!r}))"


@pytest.mark.parametrize(("folder", "has_plugin"), [("src/", True), ("", True), ("src/", False)])
def test_they_are_in_the_wheel_and_in_one_built_from_the_sdist(tmp_path, folder, has_plugin):
    files = {
        "project/pyproject.toml": "[project]\nname = 'Tiny-Kernels'\nversion = '1'",
        f"project/{folder}tiny/__init__.py": "",
        f"project/{folder}tiny/kernels/fill.cu": "",
        "site/METADATA": "",
    }
    if has_plugin:  # which finds nothing, as setuptools-scm does outside a repository
        files["site/scm-1.dist-info/METADATA"] = "Name: scm\nVersion: 1"
        files["site/scm-1.dist-info/entry_points.txt"] = "[setuptools.file_finders]\nscm = builtins:list"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    project, site = tmp_path / "project", tmp_path / "site"
    subprocess.run(["cp", "-r", project, tmp_path / "staged"], check=True)

    def python(*arguments, cwd=project, path=f"{INSIDE}:{site}"):
        command, variables = [sys.executable, "-B", *arguments], os.environ | {"PYTHONPATH": path}
        subprocess.run(command, cwd=cwd, env=variables, check=True)

    python("-c", ANSWER.format(str(site)))
    python("-c", BUILD)
    (wheel,) = project.glob("dist/*.whl")
    options = ["--version=1", "--platform=any", "--sdist=tiny_kernels-1.tar.gz", "--epoch=946684800"]
    python(LABELLER, wheel, tmp_path, *options, f"--sources={tmp_path / 'staged'}")
    with tarfile.open(tmp_path / "tiny_kernels-1.tar.gz") as sdist:
        sdist.extractall(tmp_path, filter="data")
    python("-c", BUILD, cwd=tmp_path / "tiny_kernels-1", path="")
    for built in (wheel, tmp_path / "tiny_kernels-1" / "dist" / wheel.name):
        with ZipFile(built) as archive:
            assert ("tiny/kernels/fill.cu" in archive.namelist()) == has_plugin
