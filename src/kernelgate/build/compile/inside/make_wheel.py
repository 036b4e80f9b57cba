"""Runs inside a locked environment: builds one wheel, then packs it again in a canonical form.

Packing happens here because compressed bytes depend on the zlib, and this one is locked.
"""

import argparse
import base64
import csv
import hashlib
import io
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from importlib.metadata import entry_points
from pathlib import Path

DATE = (2000, 1, 1, 0, 0, 0)

Members = dict[str, tuple[bytes, bool]]  # name -> content, and whether it is executable


def read_members(wheel: Path) -> Members:
    with zipfile.ZipFile(wheel) as archive:
        files = [info for info in archive.infolist() if not info.is_dir()]
        return {info.filename: (archive.read(info), bool(info.external_attr >> 16 & 0o100)) for info in files}


def metadata_folder(members: Members) -> str:
    return next(name.split("/")[0] for name in members if re.fullmatch(r"[^/]+\.dist-info/WHEEL", name))


def write(wheel: Path, members: Members) -> None:
    metadata = metadata_folder(members)
    record_name = f"{metadata}/RECORD"
    names = sorted(members.keys() - {record_name}, key=lambda name: (name.startswith(metadata), name))
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    for name in names:
        digest = base64.urlsafe_b64encode(hashlib.sha256(members[name][0]).digest()).rstrip(b"=").decode()
        rows.writerow([name, f"sha256={digest}", len(members[name][0])])
    rows.writerow([record_name, "", ""])
    members[record_name] = (record.getvalue().encode(), False)
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in [*names, record_name]:
            content, executable = members[name]
            info = zipfile.ZipInfo(name, DATE)
            executable |= content.startswith(
                b"\x7fELF"
            )  # CMake leaves that bit off a library on Debian alone
            info.external_attr = (0o100755 if executable else 0o100644) << 16
            archive.writestr(info, content, zipfile.ZIP_DEFLATED)


def library_headers() -> list[str]:
    """torch's headers include those of cuBLAS and its kin, which come in the wheels that torch depends on."""
    folders = Path(sysconfig.get_path("purelib")).glob("nvidia/*/include")
    return sorted(str(folder) for folder in folders if folder.parent.name != "cuda_runtime")


def asks_git_for_files() -> bool:
    """With a plugin such as setuptools-scm, setuptools ships each committed file of a package's folder."""
    return bool(entry_points(group="setuptools.file_finders"))


def answer_for_git(site: Path) -> None:
    """There is no repository here, so that plugin finds nothing, and the wheel would lack its data files."""
    files = sorted(str(Path(folder, name)) for folder, _, names in os.walk(".") for name in names)
    (site / "committed_files.py").write_text(f"def find(folder=''): return {files!a}\n")
    (plugin := site / "committed_files-0.dist-info").mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: committed-files\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text("[setuptools.file_finders]\ncommitted = committed_files:find\n")


def compile_newer_symbols(tools: Path) -> None:
    """For real-ld. It is no part of the project, so it goes neither through the compile cache nor into the tally."""
    compiler = f"{os.environ['KERNELGATE_TRIPLET']}-g++"
    subprocess.run([compiler, "-O2", "-fPIC", "-c", "newer_symbols.cpp"], cwd=tools, check=True)
    subprocess.run(["ar", "rcD", "newer_symbols.a", "newer_symbols.o"], cwd=tools, check=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    if "KERNELGATE_CROSS" in os.environ:
        compile_newer_symbols(Path(__file__).parent)
    if asks_git_for_files():
        answer_for_git(Path(__file__).parent / "site")
    if headers := library_headers():
        os.environ["CPATH"] = ":".join(filter(None, [os.environ.get("CPATH"), *headers]))
    with tempfile.TemporaryDirectory() as folder:
        # -I keeps a source folder called `build` from hiding the front end.
        command = [sys.executable, "-I", "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, "."]
        if status := subprocess.run(command, check=False).returncode:
            sys.exit(status)
        (wheel,) = Path(folder).glob("*.whl")
        write(options.output / wheel.name, read_members(wheel))


if __name__ == "__main__":
    main()
