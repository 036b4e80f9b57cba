"""When each image or installed environment was last used. An engine knows only when it made one."""

import hashlib
from pathlib import Path

from kernelgate.files import cache_dir


def marker(engine: str, name: str) -> Path:
    """An empty file, whose time is that of the last use."""
    return cache_dir() / "used" / hashlib.sha256(f"{engine} {name}".encode()).hexdigest()[:16]


def note_use(engine: str, name: str) -> None:
    marker(engine, name).parent.mkdir(parents=True, exist_ok=True)
    marker(engine, name).touch()
