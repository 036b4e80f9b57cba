"""Nix's store, through Nix's own commands."""

import hashlib
import os
import shutil
import struct
import subprocess
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from kernelgate.config.variants import LockId
from kernelgate.sandbox.images import lay_out
from kernelgate.sandbox.locks import Lock
from kernelgate.sandbox.messages import failure

STORE_TIME = 1  # of every file in the store
FIX = "Check that Nix works for this user, with `nix-store --add FILE`."


def nix_problem() -> str | None:
    return None if shutil.which("nix-store") else "nix is not installed"


def ask(*command: str | Path, fix: str = FIX) -> str:
    done = subprocess.run(
        [*command, "--option", "substitute", "false"], capture_output=True, errors="replace", check=False
    )
    if done.returncode:
        raise failure("a path in Nix's store", done.stderr, fix)
    return done.stdout.strip()


def add(path: Path) -> str:
    """The store keeps the path's last name, and of its modes only whether a file is executable."""
    return ask("nix-store", "--add", path)


def holds(path: str) -> bool:
    return not ask("nix-store", "--check-validity", "--print-invalid", path)


def forget(*paths: str) -> None:
    """What something still uses stays, for Nix's own garbage collector."""
    subprocess.run(["nix-store", "--delete", *paths], capture_output=True, check=False)


def lay_out_for_store(which: LockId, lock: Lock, root: Path) -> None:
    """Python ignores a compiled file that names another time than its source's, and the store changes those."""
    lay_out(which, lock, root)
    for compiled in list(root.rglob("__pycache__/*.pyc")):
        content = compiled.read_bytes()
        if content[4:8] == bytes(4):  # or it holds a hash, and no time
            compiled.unlink()  # it may be a hard link into the package cache
            compiled.write_bytes(content[:8] + struct.pack("<I", STORE_TIME) + content[12:])


def folder_digest(folder: Path) -> str:
    """The sha256 by which Nix knows a folder: that of its NAR. Locking needs it, and needs no Nix."""
    digest = hashlib.sha256()
    for piece in chain(_words(b"nix-archive-1"), _archive(folder)):
        digest.update(piece)
    return digest.hexdigest()


def _archive(path: Path) -> Iterator[bytes]:
    yield from _words(b"(", b"type")
    if path.is_symlink():
        yield from _words(b"symlink", b"target", bytes(path.readlink()))
    elif path.is_dir():
        yield from _words(b"directory")
        for entry in sorted(path.iterdir(), key=bytes):
            yield from _words(b"entry", b"(", b"name", os.fsencode(entry.name), b"node")
            yield from _archive(entry)
            yield from _words(b")")
    else:
        executable = (b"executable", b"") if path.stat().st_mode & 0o100 else ()
        yield from _words(b"regular", *executable, b"contents", path.read_bytes())
    yield from _words(b")")


def _words(*words: bytes) -> Iterator[bytes]:
    for word in words:
        yield from (struct.pack("<Q", len(word)), word, bytes(-len(word) % 8))
