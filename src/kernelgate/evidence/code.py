"""Tells whether two builds hold the same code, whatever their README, version or file names."""

import hashlib
import json
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from kernelgate.evidence.records import Code
from kernelgate.files import sha256_file

Files = dict[str, str]  # path when installed -> size and checksum

PROSE = re.compile(
    r"\.(md|rst|pyi)$|(^|/)((README|LICEN[CS]E|COPYING|NOTICE|CHANGE(LOG|S))(-[\w-]+)?|VERSION|version)(\.txt)?$"
)
METADATA = re.compile(r"^([^/-]+)-[^/]+\.dist-info/")
DATA = re.compile(r"^[^/]+\.data/((purelib|platlib)/)?")
# Where a version is written, by hand or by a tool such as setuptools-scm, which writes another at each commit.
VERSION_FILE = re.compile(r"(^|/)_*(init|about|version)_*\.py$|^\w+\.py$")
VERSION_LINE = re.compile(
    rb'^(_*(git_)?(version|commit)\w* *(: *\w+ *)?=| "(date|full-revisionid|version)": ).*$',  # or versioneer's JSON
    re.MULTILINE | re.IGNORECASE,
)
LONGEST_VERSION_FILE = 1 << 20


def code_files(folder: Path) -> Files:
    """The files of a build's wheels that can change a result."""
    files = {}
    for wheel in sorted(folder.glob("*.whl")):
        try:
            with zipfile.ZipFile(wheel) as archive:
                for entry in archive.infolist():
                    if not entry.is_dir() and (path := _installed_path(entry.filename)):
                        files[path] = _checksum(archive, entry)
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError):
            files[wheel.name] = sha256_file(wheel)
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


def _checksum(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> str:
    """From the archive's listing, so that a large library is not unpacked."""
    if VERSION_FILE.search(entry.filename) and entry.file_size <= LONGEST_VERSION_FILE:
        text = VERSION_LINE.sub(b"", archive.read(entry))
        return f"{len(text)} {zlib.crc32(text)}"
    return f"{entry.file_size} {entry.CRC}"


def _installed_path(name: str) -> str | None:
    if metadata := METADATA.match(name):
        return f"{metadata[1]} entry points" if name.endswith("/entry_points.txt") else None
    return None if PROSE.search(name) else DATA.sub("", name)


def _module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
