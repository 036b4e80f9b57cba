"""Small extensions in real git repositories, built with this project's own locked toolchain."""

import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import yaml

from kernelgate.config.variants import LockId
from kernelgate.project import Project
from kernelgate.sandbox.engines import HOST
from kernelgate.sandbox.environments import locked_environment

ROOT = Path(__file__).parent.parent
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
KERNEL = """
namespace { __global__ void twice(float* x) { x[threadIdx.x] *= 2; } }
void launch(float* x) { twice<<<1, 32>>>(x); }
"""
NVCC = 'nvcc -w -c -Xcompiler -fPIC -arch="sm_${CUDAARCHS%%-*}" kernel.cu -o "$TMPDIR/k.o"\n'
LINK = 'g++ -shared "$TMPDIR/k.o" -o "$OUT/libtiny.so"\n'

# A build backend that runs build.sh and packs what it leaves in $OUT: quick, and easy to make misbehave.
BACKEND = """
import os, subprocess, tempfile, zipfile
from pathlib import Path

def build_wheel(folder, config_settings=None, metadata_directory=None):
    out = Path(tempfile.mkdtemp())
    subprocess.run(["bash", "-e", "build.sh"], env=os.environ | {"OUT": str(out)}, check=True)
    tag = "py3-none-linux_x86_64" if "KERNELGATE_TARGET" in os.environ else "py3-none-any"
    tag = os.environ.get("TAG", tag)
    with zipfile.ZipFile(f"{folder}/tiny-1.0-{tag}.whl", "w") as wheel:
        for file in out.iterdir():
            wheel.write(file, f"tiny/{file.name}")
        metadata = "Metadata-Version: 2.1\\nName: tiny\\nVersion: 1.0\\n" + os.environ.get("METADATA", "")
        wheel.writestr("tiny-1.0.dist-info/METADATA", metadata)
        wheel.writestr("tiny-1.0.dist-info/WHEEL", f"Wheel-Version: 1.0\\nTag: {tag}\\n")
    return f"tiny-1.0-{tag}.whl"
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


class Extension:
    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True, exist_ok=True)
        self.git("init", "--quiet")

    @classmethod
    def scripted(cls, root, script=NVCC + LINK, *, package=None, bare=None, **matrix):
        """`bare` is the lock of an environment with no compiler, to use in place of the toolchain."""
        extension = cls(root)
        ours = Project(ROOT).matrix.environments["build"].model_dump(mode="json")
        settings = {
            "version": 1,
            "python": [PYTHON],
            "packages": [package or {}],
            "targets": {"sm70": {}, "sm90": {}, "cpu": {}},
            "environments": {"build": {} if bare else ours},
        }
        lock = f"ci/locks/build-py{PYTHON}.json"
        extension.commit(
            {
                "ci/matrix.yaml": yaml.safe_dump(settings | matrix),
                lock: bare or (ROOT / lock).read_text(),
                "docker/Dockerfile": (ROOT / "docker/Dockerfile").read_text(),
                ".gitignore": "/dist/\n*.tmp\n",
                "pyproject.toml": PYPROJECT,
                "backend.py": BACKEND,
                "build.sh": script,
                "kernel.cu": KERNEL,
            }
        )
        return extension

    @classmethod
    def copied(cls, source, root):
        return cls(shutil.copytree(source, root))

    @property
    def project(self):
        return Project(self.root)

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def commit(self, files=None):
        self.write(files or {})
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", "Change")
        return self.git("rev-parse", "HEAD")

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.root, text=True).strip()

    def start(self, *arguments, before=(), **options):
        command = [*before, sys.executable, "-m", "kernelgate", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.root, **pipes, **options)

    def run(self, *arguments, expect=0, **options):
        process = self.start(*arguments, **options)
        output = process.communicate()[0]
        assert process.returncode == expect, output
        return output

    def dist(self, target):
        return self.root / "dist" / target / f"py{PYTHON}"

    def record(self, target):
        return json.loads((self.dist(target) / "build.json").read_text())


@cache
def toolchain():
    return locked_environment(Project(ROOT), LockId("build", PYTHON), HOST)
