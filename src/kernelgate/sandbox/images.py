"""Turns a lock into something that runs: a folder on the host, or a container image."""

import hashlib
import subprocess
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from kernelgate.files import cache_dir
from kernelgate.sandbox.engines import Engine
from kernelgate.sandbox.folders import scratch, umask
from kernelgate.sandbox.locks import Lock
from kernelgate.sandbox.messages import failure, say

DOCKERFILE = Path("docker/Dockerfile")
IMAGE_PREFIX = Path("/opt/env")
SYSROOT = Path("x86_64-conda-linux-gnu/sysroot")
LINKS = {
    "lib64": IMAGE_PREFIX / SYSROOT / "lib64",
    "sbin/ldconfig": IMAGE_PREFIX / SYSROOT / "sbin" / "ldconfig",
    "bin/sh": IMAGE_PREFIX / "bin" / "bash",
    "bin/bash": IMAGE_PREFIX / "bin" / "bash",
    "usr/bin/env": IMAGE_PREFIX / "bin" / "env",
}
UNUSED = ("locale-archive.tmpl", "/share/doc", "/share/man")
CHUNK = 1 << 16
LAYOUT = 1  # raise it when the same lock would give another image


def host_prefix(name: str, lock: Lock, python: str) -> Path:
    """It appears under its final name only when complete."""
    prefix = cache_dir() / "environments" / lock.digest[:16]
    if not prefix.exists():
        with _one_at_a_time(lock), scratch() as folder:
            if not prefix.exists():
                _install(name, lock, python, folder / "env", prefix)
                prefix.parent.mkdir(exist_ok=True)
                (folder / "env").rename(prefix)
    return prefix


def image(engine: Engine, name: str, lock: Lock, python: str, dockerfile: bytes) -> str:
    recipe = hashlib.sha256(f"{LAYOUT} {lock.digest} ".encode() + dockerfile).hexdigest()
    tag = f"localhost/kernelgate:py{python}-{recipe[:16]}"
    if not _exists(engine, tag):
        with _one_at_a_time(lock), scratch() as folder:
            if not _exists(engine, tag):
                _lay_out(name, lock, python, folder / "rootfs")
                say(f"Making the {engine} image {tag}")
                _build(engine, tag, folder, dockerfile)
    return tag


@contextmanager
def _one_at_a_time(lock: Lock) -> Iterator[None]:
    with FileLock(cache_dir() / "turns" / lock.digest[:16]):
        yield


def _install(name: str, lock: Lock, python: str, prefix: Path, used_at: Path) -> None:
    from kernelgate.sandbox import (
        conda,
        pip,  # a machine that only runs gates need not have rattler or uv
    )

    say(f"Installing the {name} environment: {len(lock.conda) + len(lock.pip)} locked packages")
    conda.install(lock.conda, prefix, used_at)
    pip.install(lock.pip, python, prefix, used_at)


def _lay_out(name: str, lock: Lock, python: str, root: Path) -> None:
    prefix = root / IMAGE_PREFIX.relative_to("/")
    with umask(0o022):
        _install(name, lock, python, prefix, IMAGE_PREFIX)
        for link, target in LINKS.items():
            (root / link).parent.mkdir(parents=True, exist_ok=True)
            (root / link).symlink_to(target)
        # The image is read-only, so Python could not keep what it compiles. A file that fails is only slower.
        command = [str(prefix / "bin" / "python"), "-I", "-m", "compileall", "-qq", "-j0"]
        command += ["--invalidation-mode=timestamp", "-x", "/(tests?|testing|idlelib|models/[^/]+)/"]
        subprocess.run([*command, prefix / "lib" / f"python{python}"], capture_output=True, check=False)


def _exists(engine: Engine, tag: str) -> bool:
    return subprocess.run([engine, "image", "inspect", tag], capture_output=True, check=False).returncode == 0


def _build(engine: Engine, tag: str, folder: Path, dockerfile: bytes) -> None:
    """An import that is cut short may still succeed, so only the build that follows a whole one gets the tag."""
    imported, context = f"{tag}-{folder.name[:8]}", folder / "context"
    context.mkdir()
    (context / "Dockerfile").write_bytes(dockerfile)
    try:
        _ask([engine, "import", "-", imported], folder / "log", folder / "rootfs")
        options = ["--force-rm", "--quiet", f"--build-arg=ROOTFS={imported}", f"--tag={tag}"]
        _ask([engine, "build", *options, str(context)], folder / "log")
    finally:
        subprocess.run([engine, "rmi", imported], capture_output=True, check=False)


def _ask(command: list[str], log: Path, tree: Path | None = None) -> None:
    """Runs an engine's command, with `tree` as a tar stream on its input."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
    with suppress(BrokenPipeError), process:
        if tree is not None:
            with tarfile.open(mode="w|", fileobj=process.stdin, bufsize=CHUNK) as archive:
                for folder in sorted(tree.iterdir()):
                    archive.add(folder, folder.name, filter=_owned_by_root)
    if process.wait():
        fix = f"Check {DOCKERFILE}, or use `--engine host`."
        raise failure(f"the {command[0]} image", log.read_text(errors="replace"), fix)


def _owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if entry.name.endswith(UNUSED):
        return None
    entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "", "", int(entry.mtime)
    return entry
