"""Reads an untrusted wheel within limits. No name from inside it is ever used as a path."""

import base64
import csv
import errno
import hashlib
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from packaging.tags import Tag, parse_tag
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from kernelgate.audit.report import Finding, some
from kernelgate.errors import BadInput

MAX_FILES = 200_000
MAX_UNPACKED = 8 << 30
MAX_RATIO = 100  # of unpacked to packed size, for a wheel that unpacks to more than SMALL
SMALL = 256 << 20
MAX_METADATA = 64 << 20
CHUNK = 1 << 20
ELF_MAGIC = b"\x7fELF"
FATBIN_MAGIC = b"\x50\xed\x55\xba"
RECORD_HASHES = ("sha256", "sha384", "sha512")


class Wheel:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path = path
        self._archive = archive
        self._files = [info for info in archive.infolist() if not info.filename.endswith("/")]
        self._refuse_unsafe()
        self._metadata = self._metadata_folder()
        self.version, self.tags = self._labels()
        self._record = {row[0]: row[1:] for row in csv.reader(io.StringIO(self._text("RECORD"))) if row}
        self._seen: dict[str, list[str]] = {}

    def binaries(self, copy: Path) -> Iterator[str]:
        """Hashes every file. Yields the name of each compiled one while `copy` holds it."""
        for info in self._files:
            algorithm = next(iter(self._record.get(info.filename, [])), "").partition("=")[0]
            digest = hashlib.new(algorithm if algorithm in RECORD_HASHES else "sha256")
            with _refusing_damage(self.path), ExitStack() as stack:
                member = stack.enter_context(self._archive.open(info))
                chunk = member.read(CHUNK)
                compiled = chunk.startswith((ELF_MAGIC, FATBIN_MAGIC))
                output = stack.enter_context(copy.open("wb")) if compiled else None
                while chunk:
                    digest.update(chunk)
                    if output:
                        output.write(chunk)
                    chunk = member.read(CHUNK)
            encoded = base64.urlsafe_b64encode(digest.digest()).decode().rstrip("=")
            self._seen[info.filename] = [f"{digest.name}={encoded}", str(info.file_size)]
            if compiled:
                yield info.filename

    def check_record(self) -> Finding:
        """Call it once `binaries` has been through the files."""
        unlisted_by_rule = {f"{self._metadata}/RECORD{suffix}" for suffix in ("", ".jws", ".p7s")}
        problems = []
        for name in sorted((self._seen.keys() | self._record.keys()) - unlisted_by_rule):
            digest, size = (*self._record.get(name, ()), "", "")[:2]
            if name not in self._record:
                problems.append(f"{name} is not listed")
            elif name not in self._seen:
                problems += [] if name.endswith("/") else [f"{name} is listed but absent"]
            elif digest.rstrip("=") != self._seen[name][0] or size not in ("", self._seen[name][1]):
                problems.append(f"{name} differs from its hash or size")
        if problems:
            return Finding(check="record", level="error", message=f"RECORD does not match: {some(problems)}")
        return Finding(check="record", level="ok", message=f"RECORD matches all {len(self._seen)} files")

    def _refuse_unsafe(self) -> None:
        if len(self._files) > MAX_FILES:
            raise BadInput(f"{self.path} holds {len(self._files):,} files, past the limit of {MAX_FILES:,}.")
        limit = min(MAX_UNPACKED, max(SMALL, MAX_RATIO * self.path.stat().st_size))
        if (size := sum(info.file_size for info in self._files)) > limit:
            raise BadInput(
                f"{self.path} unpacks to {size >> 20:,} MiB, past the limit of {limit >> 20:,} MiB "
                f"({MAX_RATIO} times its size, and at most {MAX_UNPACKED >> 30} GiB). "
                "Audit one library from it instead."
            )
        for name, count in Counter(self._archive.namelist()).items():
            if re.match(r"[/\\]|[A-Za-z]:", name) or ".." in re.split(r"[/\\]", name):
                raise BadInput(f"{self.path} has a path that leaves its folder, {name!r}. Do not install it.")
            if count > 1:
                raise BadInput(
                    f"{self.path} holds {name!r} twice, so installers may disagree. Build it again."
                )
        # zipfile cannot bound the output of the other methods, and no wheel builder uses them.
        if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in self._files):
            raise BadInput(
                f"{self.path} uses a compression other than deflate. Pack it again with `wheel pack`."
            )

    def _metadata_folder(self) -> str:
        folders = [
            info.filename for info in self._files if re.fullmatch(r"[^/]+\.dist-info/WHEEL", info.filename)
        ]
        if len(folders) != 1:
            raise BadInput(
                f"{self.path} is a zip file but not a wheel: it needs exactly one .dist-info/WHEEL."
            )
        return folders[0].removesuffix("/WHEEL")

    def _labels(self) -> tuple[Version, frozenset[Tag]]:
        """Installers go by the file's name. A wheel that was renamed to something else has its own word."""
        try:
            _, version, _, tags = parse_wheel_filename(self.path.name)
        except InvalidWheelFilename:
            version = Version(self._metadata.removesuffix(".dist-info").rpartition("-")[2])
            tags = frozenset().union(*map(parse_tag, re.findall(r"(?m)^Tag: *(\S+)", self._text("WHEEL"))))
        return version, tags

    def _text(self, name: str) -> str:
        try:
            with self._archive.open(f"{self._metadata}/{name}") as member:
                return member.read(MAX_METADATA).decode(errors="replace")
        except KeyError:
            return ""


@contextmanager
def open_wheel(path: Path) -> Iterator[Wheel]:
    with ExitStack() as stack:
        with _refusing_damage(path):
            wheel = Wheel(path, stack.enter_context(zipfile.ZipFile(path)))
        yield wheel


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    damage = (zipfile.BadZipFile, zlib.error, csv.Error, EOFError, RuntimeError, ValueError)
    try:
        yield
    except (*damage, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # that one is a seek to a wild offset
            raise
        raise BadInput(f"{path} is truncated or damaged ({error}). Download or build it again.") from None
