"""Tells whether two builds hold the same code, whatever their README, version or file names."""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

from kernelgate.evidence.records import Code
from kernelgate.files import sha256_file

Files = dict[str, str]  # path when installed -> size and checksum

PROSE = re.compile(r"\.(md|rst|pyi)$|(^|/)(README|LICEN[CS]E|NOTICE|CHANGELOG)(\.txt)?$")
METADATA = re.compile(r"^([^/-]+)-[^/]+\.dist-info/")
DATA = re.compile(r"^[^/]+\.data/((purelib|platlib)/)?")


def code_files(folder: Path) -> Files:
    """The files of a build's wheels that can change a result. Only each archive's listing is read."""
    files = {}
    for wheel in sorted(folder.glob("*.whl")):
        try:
            with zipfile.ZipFile(wheel) as archive:
                entries = archive.infolist()
        except zipfile.BadZipFile:
            files[wheel.name] = sha256_file(wheel)
            continue
        for entry in entries:
            if not entry.is_dir() and (path := _installed_path(entry.filename)):
                files[path] = f"{entry.file_size} {entry.CRC}"
    return files


def code_of(files: Files, modules: Iterable[str] | None) -> Code:
    """`modules` are those that had been imported. The other Python files did not run. None means that all did."""
    imported = None if modules is None else set(modules)
    ran = {
        path: checksum
        for path, checksum in files.items()
        if imported is None or not path.endswith(".py") or _module_name(path) in imported
    }
    digest = hashlib.sha256(json.dumps(ran, sort_keys=True).encode()).hexdigest()
    return Code(digest=digest, modules=None if imported is None else tuple(sorted(imported)))


def holds(files: Files, code: Code) -> bool:
    return code_of(files, code.modules).digest == code.digest


def _installed_path(name: str) -> str | None:
    if metadata := METADATA.match(name):
        return f"{metadata[1]} entry points" if name.endswith("/entry_points.txt") else None
    return None if PROSE.search(name) else DATA.sub("", name)


def _module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
