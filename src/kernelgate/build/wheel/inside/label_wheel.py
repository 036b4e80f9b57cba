"""Runs inside a locked environment: gives a wheel its version, tag and requirement on torch, and packs its sdist.

Packing happens here because compressed bytes depend on the zlib, and this one is locked.
"""

import argparse
import email
import gzip
import importlib
import io
import os
import re
import tarfile
from collections import Counter
from pathlib import Path

packing = importlib.import_module("make_wheel")  # compile/inside/make_wheel.py, copied beside this


Members = dict[str, tuple[bytes, bool]]


def edit(members: Members, name: str, pattern: str, replacement: str, count: int = 0) -> None:
    text = re.sub(pattern, replacement, members[name][0].decode(), count=count, flags=re.MULTILINE)
    members[name] = (text.encode(), False)


def with_version(members: Members, version: str) -> Members:
    old = packing.metadata_folder(members).removesuffix(".dist-info")
    new = f"{old.rpartition('-')[0]}-{version}"
    edit(members, f"{old}.dist-info/METADATA", r"^Version: .*$", f"Version: {version}", count=1)
    folders = rf"^{re.escape(old)}(?=\.(dist-info|data)/)"
    return {re.sub(folders, new, name): member for name, member in members.items()}


def label(wheel: Path, output: Path, version: str, platform: str, requirement: str) -> None:
    name, _, *tags = wheel.stem.split("-")
    members = with_version(packing.read_members(wheel), version)
    metadata = packing.metadata_folder(members)
    tags[-1] = platform
    edit(members, f"{metadata}/WHEEL", r"^(Tag: \w+-\w+-)\S+", rf"\g<1>{platform}")
    if requirement:  # beside the project's own, since an installer must meet both
        added = rf"\g<0>\nRequires-Dist: {requirement}"
        edit(members, f"{metadata}/METADATA", r"^Version: .*$", added, count=1)
    packing.write(output / f"{'-'.join([name, version, *tags])}.whl", members)


def pack_sources(wheel: Path, sources: Path, sdist: Path, epoch: int) -> None:
    """The very files that the wheel was built from. A backend's own sdist often lacks the headers and .cu files."""
    top = sdist.name.removesuffix(".tar.gz")
    members = with_version(packing.read_members(wheel), top.rpartition("-")[2])
    files = {
        str(path.relative_to(sources)): (path.read_bytes(), bool(path.stat().st_mode & 0o100))
        for folder, _, names in os.walk(sources, followlinks=True)  # installers refuse some links
        for path in (Path(folder, name) for name in names)
        if path.is_file()
    }
    files["PKG-INFO"] = members[f"{packing.metadata_folder(members)}/METADATA"]
    if packing.asks_git_for_files():
        files |= list_for_setuptools(files, members)
    with (
        sdist.open("wb") as file,
        gzip.GzipFile("", "wb", fileobj=file, mtime=epoch) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.PAX_FORMAT) as archive,
    ):
        for name, (content, executable) in sorted(files.items()):
            info = tarfile.TarInfo(f"{top}/{name}")
            info.size, info.mtime, info.mode = len(content), epoch, 0o755 if executable else 0o644
            archive.addfile(info, io.BytesIO(content))


def list_for_setuptools(files: Members, wheel: Members) -> Members:
    """In an sdist, this answers for git. setuptools looks for it in the folder that holds the packages."""
    name = re.sub(r"[^\w.]+", "_", email.message_from_bytes(files["PKG-INFO"][0])["Name"])
    modules = [it for it in wheel if it.endswith(".py")]
    folders = Counter(
        path.removesuffix(it) for it in modules for path in files if f"/{path}".endswith(f"/{it}")
    )
    folder = min(folders, key=lambda it: (-folders[it], len(it), it), default="")
    return {f"{folder}{name}.egg-info/SOURCES.txt": (os.fsencode("\n".join(sorted(files))), False)}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("wheel", type=Path)
    parser.add_argument("output", type=Path)
    for option in ("version", "platform", "requirement", "sdist", "sources", "epoch"):
        parser.add_argument(f"--{option}", default="")
    options = parser.parse_args()
    label(options.wheel, options.output, options.version, options.platform, options.requirement)
    if options.sdist:
        pack_sources(options.wheel, Path(options.sources), options.output / options.sdist, int(options.epoch))


if __name__ == "__main__":
    main()
