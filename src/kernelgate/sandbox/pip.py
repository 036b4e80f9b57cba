"""Resolves and installs Python packages, with uv."""

import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelgate.config.matrix import GLIBC
from kernelgate.errors import BadInput, CannotRun
from kernelgate.files import cache_dir
from kernelgate.sandbox.folders import scratch
from kernelgate.sandbox.locks import PipPackage
from kernelgate.sandbox.messages import failure

NETWORK_FIX = "Check the network, or name a mirror of the Python index in UV_DEFAULT_INDEX."
TORCH_INDEX_VARIABLE = "KERNELGATE_TORCH_INDEX"  # a mirror, with a folder for each build, such as cu126
LABELLED_TORCH = re.compile(r"torch *== *[\w.]+\+(cpu|cu\d+)\b")


def resolve(
    requirements: Sequence[str], python: str, supplied: Sequence[str], glibc: str = GLIBC
) -> tuple[PipPackage, ...]:
    return tuple(
        PipPackage(
            name=package["name"],
            version=package["version"],
            sha256=tuple(sorted(wheel["hashes"]["sha256"] for wheel in package["wheels"])),
        )
        for package in _compile(requirements, python, supplied, glibc=glibc)
    )


def addresses(packages: Sequence[PipPackage], python: str) -> dict[str, str]:
    """Where the index has each of their files today, by sha256."""
    listed = _compile([f"{it.name}=={it.version}" for it in packages], python, (), "--no-deps")
    found = {
        wheel["hashes"]["sha256"]: wheel.get("url") or Path(wheel["path"]).as_uri()
        for package in listed
        for wheel in package["wheels"]
    }
    if absent := [package.name for package in packages if not found.keys() >= set(package.sha256)]:
        raise CannotRun(f"The index lacks a locked file of {', '.join(absent)}. {NETWORK_FIX}")
    return found


def _compile(
    requirements: Sequence[str], python: str, supplied: Sequence[str], *more: str, glibc: str = GLIBC
) -> list[Any]:
    """The packages of a pylock.toml."""
    if not requirements:
        return []
    with scratch() as folder:
        (folder / "wanted.in").write_text("\n".join(requirements))
        (folder / "supplied.txt").write_text("\n".join(supplied))
        options = ["--excludes", "supplied.txt", "--format", "pylock.toml", "--python", sys.executable, *more]
        resolved = _uv(folder, python, glibc, "compile", "wanted.in", *options, *_torch_source(requirements))
    return list(tomllib.loads(resolved).get("packages", ()))


def install(packages: Sequence[PipPackage], python: str, prefix: Path, used_at: Path, glibc: str) -> None:
    """Installs into the environment at `prefix`, which will be moved to `used_at`."""
    if not packages:
        return
    _install(packages, python, glibc, "--python", str(prefix / "bin" / "python"), "--break-system-packages")
    for script in (prefix / "bin").iterdir():
        if script.is_file() and not script.is_symlink() and script.stat().st_size < 16_384:
            text = script.read_bytes()
            if text.startswith(b"#!") and bytes(prefix) in text:
                script.unlink()  # it may be a hard link into the package cache
                script.write_bytes(text.replace(bytes(prefix), bytes(used_at)))
                script.chmod(0o755)


def unpack(package: PipPackage, python: str, folder: Path) -> None:
    """The package's files alone, to be looked at."""
    _install([package], python, GLIBC, "--python", sys.executable, "--target", str(folder))


def _install(packages: Sequence[PipPackage], python: str, glibc: str, *where: str) -> None:
    lines = [
        " ".join([f"{package.name}=={package.version}", *(f"--hash=sha256:{sha}" for sha in package.sha256)])
        for package in packages
    ]
    with scratch() as folder:
        (folder / "locked.txt").write_text("\n".join(lines))
        options = ["--no-deps", "--require-hashes", *where, *_torch_source(lines)]
        _uv(folder, python, glibc, "install", "-r", "locked.txt", *options)


def _torch_source(requirements: Sequence[str]) -> list[str]:
    """A torch with a label comes from torch's own index, which uv knows, or from a mirror of it.

    Neither is given as a further index, since it holds old copies of much else.
    """
    labels = {match[1] for match in map(LABELLED_TORCH.match, requirements) if match}
    if mirror := os.environ.get(TORCH_INDEX_VARIABLE):
        return [f"--find-links={mirror.rstrip('/')}/{label}/torch/" for label in labels]
    return [f"--torch-backend={label}" for label in labels]


def _uv(folder: Path, python: str, glibc: str, *arguments: str) -> str:
    from uv import find_uv_bin  # an offline machine that only gates need not have it

    command = [find_uv_bin(), "pip", *arguments, "--quiet", "--system-certs", "--only-binary", ":all:"]
    command += [
        "--python-version",
        python,
        "--python-platform",
        f"x86_64-manylinux_{glibc.replace('.', '_')}",
    ]
    command += ["--cache-dir", str(cache_dir() / "packages" / "uv")]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, umask=0o022, check=False)
    if done.returncode == 0:
        return done.stdout
    if arguments[0] == "compile" and "No solution found" in done.stderr:
        newer = ", or raise its `glibc` if it holds a server" * ("no usable wheels" in done.stderr)
        raise failure("a lock", done.stderr, f"Change the environment's `pip` list{newer}.", BadInput)
    fix = NETWORK_FIX
    if "--find-links" in done.stderr or any(it.startswith("--torch-backend") for it in arguments):
        fix = f"Check that torch's index has this build, or name a mirror of that index in {TORCH_INDEX_VARIABLE}."
    raise failure("the locked environment", done.stderr, fix, CannotRun)
