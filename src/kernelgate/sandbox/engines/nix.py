"""Nix: each command is a derivation, built in Nix's sandbox. The image is a path in the store."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from kernelgate.config.variants import LockId
from kernelgate.files import cache_dir
from kernelgate.sandbox import nix_store
from kernelgate.sandbox.engines.engine import Engine, Mount
from kernelgate.sandbox.folders import scratch
from kernelgate.sandbox.images import IMAGE_PREFIX, one_at_a_time, root_name
from kernelgate.sandbox.locks import Lock
from kernelgate.sandbox.messages import say

ENGINE_FAILED = 125
CALL = "kernelgate.sandbox.engines.nix_call"


class Nix(Engine):
    name = "nix"
    contained = True
    runs_gates = False  # a derivation has no GPU

    def problem(self) -> str | None:
        return nix_store.nix_problem()

    def install(self, root: Path, which: LockId, lock: Lock) -> tuple[Path, str]:
        """The image is a link in the cache, which keeps its target from Nix's garbage collector."""
        link = cache_dir().absolute() / self.name / root_name(which, lock)
        if not _leads_to_store(link):
            with one_at_a_time(lock), scratch() as folder:
                if not _leads_to_store(link):
                    image = folder / f"kernelgate-{link.name}"
                    nix_store.lay_out_for_store(which, lock, image)
                    say(f"Adding {image.name} to Nix's store")
                    link.parent.mkdir(exist_ok=True)
                    nix_store.ask("nix-store", "--realise", nix_store.add(image), "--add-root", link)
        return IMAGE_PREFIX, str(link)

    def installed(self) -> dict[str, float]:
        links = sorted(cache_dir().absolute().glob(f"{self.name}/*"))
        return {str(link): link.lstat().st_mtime for link in links}

    def uninstall(self, name: str) -> None:
        image = str(Path(name).readlink())
        Path(name).unlink()
        nix_store.forget(image)

    def entry(self, image: str | None, mounts: Sequence[Mount], gpu: bool, network: bool) -> list[str]:
        assert image and not gpu and not network
        listed = json.dumps([[str(mount.source), str(mount.inside), mount.writable] for mount in mounts])
        return [sys.executable, "-P", "-m", CALL, str(Path(image).readlink()), listed]

    def start_problem(self, status: int, gpu: bool) -> str | None:
        if status != ENGINE_FAILED:
            return None
        return f"{self} could not run the command in its sandbox. Mend it, or use another `--engine`."


def _leads_to_store(link: Path) -> bool:
    return link.is_symlink() and nix_store.holds(str(link.readlink()))
