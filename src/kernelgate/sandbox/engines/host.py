"""No container: nothing is mounted, so nothing is read-only, and the network stays in reach."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kernelgate.config.variants import LockId
from kernelgate.files import cache_dir
from kernelgate.sandbox.engines.engine import Engine, Mount, Portable
from kernelgate.sandbox.images import host_name, host_prefix, lay_out_prefix
from kernelgate.sandbox.locks import Lock


class Host(Engine):
    name = "host"
    contained = False

    def shell_test(self, gpu: bool) -> str:
        return "true"

    def portable(self, which: LockId, lock: Lock, cache: Path) -> Portable:
        return Portable(
            host_name(lock), partial(lay_out_prefix, which, lock, cache / host_name(lock)), Path()
        )

    def install(self, root: Path, which: LockId, lock: Lock) -> tuple[Path, None]:
        return host_prefix(which.environment, lock, which.python), None

    def installed(self) -> dict[str, float]:
        return {str(prefix): prefix.stat().st_mtime for prefix in sorted(cache_dir().glob("environments/*"))}

    def entry(self, image: str | None, mounts: Sequence[Mount], gpu: bool, network: bool) -> list[str]:
        return []
