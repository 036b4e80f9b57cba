"""`kernelgate clean`: removes the images, environments and compiled objects that have not been used of late."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from kernelgate.errors import CannotRun
from kernelgate.files import cache_dir
from kernelgate.mutex import locked
from kernelgate.sandbox.engines import ENGINES
from kernelgate.sandbox.folders import discard
from kernelgate.sandbox.last_use import marker

DAY = 24 * 60 * 60
OF_BUILDS = ("objects", "refused", "differing")


def clean(days: int, dry_run: bool) -> Iterator[str]:
    """Yields a line for each thing."""
    oldest, verb = time.time() - days * DAY, "Would remove" if dry_run else "Removed"
    uninstalled = False
    for engine in ENGINES.values():
        for name, made in () if engine.problem() else engine.installed().items():
            used = marker(engine.name, name)
            if (used.stat().st_mtime if used.exists() else made) > oldest:
                continue
            try:
                if not dry_run:
                    engine.uninstall(name)
                    used.unlink(missing_ok=True)
            except CannotRun as error:
                yield f"Kept {name} ({engine}): {error}"
            else:
                uninstalled = True
                yield f"{verb} {name} ({engine})"
    for folder in (folder for kind in OF_BUILDS for folder in sorted(cache_dir().glob(f"{kind}/*"))):
        if folder.stat().st_mtime <= oldest:
            with suppress(BlockingIOError), locked(folder, wait=False):  # unless a build holds it
                if not dry_run:
                    discard(folder)
                yield f"{verb} {folder}"
    # Environments share their files with the downloads, so the room comes back only when those go too.
    if (downloads := cache_dir() / "packages").exists() and (uninstalled or days == 0):
        with suppress(BlockingIOError), ExitStack() as installations:
            for installation in cache_dir().glob("installing/*"):
                installations.enter_context(locked(installation, wait=False))
            if not dry_run:
                discard(downloads)
            yield f"{verb} {downloads}"
