"""Reads an untrusted wheel within limits. No name from inside it is ever used as a path."""

import csv
import errno
import re
import shutil
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, BinaryIO, cast

from installer.records import InvalidRecordEntry, RecordEntry, parse_record_file
from packaging.tags import Tag, parse_tag
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from kernelgate.audit.audit_report import Finding, some
from kernelgate.audit.formats import START_BYTES, Format, format_of
from kernelgate.errors import BadInput
from kernelgate.progress import progress

MAX_FILES = 200_000
MAX_UNPACKED = 8 << 30
MAX_RATIO = 100  # of unpacked to packed size, for a wheel that unpacks to more than SMALL
SMALL = 256 << 20
MAX_METADATA = 64 << 20
RECORD_HASHES = ("sha256", "sha384", "sha512")


class Wheel:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path = path
        self._archive = archive
        self._files = [info for info in archive.infolist() if not info.filename.endswith("/")]
        self._refuse_unsafe()
        self._metadata = self._metadata_folder()
        self.version, self.tags = self._labels()
        self.names = [info.filename for info in self._files]
        self._problems: list[str] = []
        self._record = self._read_record()

    def open(self, name: str) -> IO[bytes]:
        return self._archive.open(name)

    def code_files(self, copy: Path) -> Iterator[tuple[str, Format]]:
        """Holds every file to RECORD. Yields each that may hold code, while `copy` holds it unless it is opaque."""
        for name in progress(self.names, f"files of {self.path.name}", len(self.names)):
            with refusing_damage(self.path), self.open(name) as member:
                kind = format_of(name, member.read(START_BYTES))
                member.seek(0)
                if kind and not kind.opaque:
                    with copy.open("w+b") as output:
                        shutil.copyfileobj(member, output)
                        output.seek(0)
                        self._hold_to_record(name, output)
                else:
                    self._hold_to_record(name, member)
            if kind:
                yield name, kind

    def check_record(self) -> Finding:
        """Call it once `code_files` has been through the files."""
        absent = [name for name in self._record.keys() - self.names if not name.endswith("/")]
        if problems := sorted([*self._problems, *(f"{name} is listed but absent" for name in absent)]):
            return Finding(check="record", level="error", message=f"RECORD does not match: {some(problems)}")
        return Finding(check="record", level="ok", message=f"RECORD matches all {len(self.names)} files")

    def _read_record(self) -> dict[str, RecordEntry]:
        entries = {}
        for line in filter(None, re.split(r"[\r\n]", self._text("RECORD"))):
            try:
                for name, digest, size in parse_record_file([line]):
                    entries[name] = RecordEntry.from_elements(name, digest.rstrip("="), size)
            except InvalidRecordEntry as error:
                self._problems.append(f"{line!r} is not a valid row ({error})")
        return entries

    def _hold_to_record(self, name: str, content: IO[bytes]) -> None:
        if name in (f"{self._metadata}/RECORD{suffix}" for suffix in ("", ".jws", ".p7s")):
            return
        if (entry := self._record.get(name)) is None:
            self._problems.append(f"{name} is not listed")
        elif not (
            entry.hash_
            and entry.hash_.name in RECORD_HASHES
            and entry.validate_stream(cast(BinaryIO, content))
        ):
            self._problems.append(f"{name} differs from its hash or size")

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
        with refusing_damage(path):
            wheel = Wheel(path, stack.enter_context(zipfile.ZipFile(path)))
        yield wheel


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    damage = (zipfile.BadZipFile, zlib.error, csv.Error, EOFError, RuntimeError, ValueError)
    try:
        yield
    except (*damage, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # that one is a seek to a wild offset
            raise
        raise BadInput(f"{path} is truncated or damaged ({error}). Download or build it again.") from None
