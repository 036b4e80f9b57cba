"""Runs in Nix's sandbox, which has no /lib64 and no /opt: makes an image's folder the root, as a container would.

As a builder, it takes `IMAGE [SOURCE INSIDE]... -- COMMAND...`, and gives the command the derivation's `job` to read.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC = 0x1, 0x20, 0x1000, 0x4000
LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # a remount may not drop these

libc = ctypes.CDLL(None, use_errno=True)


def require_sandbox() -> None:
    if os.getpid() != 1:  # as a builder is, in a namespace of its own
        sys.exit("Nix's sandbox is off. Set `sandbox = true` in nix.conf.")


def enter(image: Path, mounts: Sequence[tuple[Path, Path, bool]]) -> None:
    """Each mount is a source, its place inside, and whether it is writable."""
    user, group = os.getuid(), os.getgid()
    if libc.unshare(CLONE_NEWUSER | CLONE_NEWNS):
        reason = os.strerror(ctypes.get_errno())
        sys.exit(
            f"Cannot make a user namespace in Nix's sandbox: {reason}. Allow unprivileged user namespaces."
        )
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    root = Path("root").absolute()
    (root / "tmp").mkdir(parents=True)
    mount(root, root, MS_BIND)
    system = [(root / "tmp", Path("/tmp"), True), *((Path(it), Path(it), True) for it in ("/dev", "/proc"))]
    for entry in image.iterdir():
        if entry.is_symlink():
            (root / entry.name).symlink_to(entry.readlink())
        else:
            system.append((entry, Path("/", entry.name), False))
    # The image's folders are read-only, so what goes in one of them needs a place beside their contents.
    for source, inside, writable in [
        *spread(system, [it[1] for it in mounts]),
        *sorted(mounts, key=lambda it: it[1]),
    ]:
        bind(source, root / inside.relative_to("/"), writable)
    make_read_only(root)
    os.chroot(root)
    os.chdir("/")


def spread(folders: list[tuple[Path, Path, bool]], places: list[Path]) -> list[tuple[Path, Path, bool]]:
    """Replaces a read-only folder by its entries, wherever one of `places` lies in it."""
    found = []
    for source, inside, writable in folders:
        if writable or source.is_symlink() or not any(inside in place.parents for place in places):
            found.append((source, inside, writable))
        else:
            found += spread([(entry, inside / entry.name, False) for entry in source.iterdir()], places)
    return found


def bind(source: Path, place: Path, writable: bool) -> None:
    (place if source.is_dir() else place.parent).mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        place.symlink_to(source.readlink())
        return
    if not place.exists():
        place.touch()
    mount(source, place, MS_BIND | MS_REC)
    if not writable:
        make_read_only(place)


def make_read_only(place: Path) -> None:
    mount(place, place, MS_REMOUNT | MS_BIND | MS_RDONLY | os.statvfs(place).f_flag & LOCKED_FLAGS)


def mount(source: Path, place: Path, flags: int) -> None:
    if libc.mount(bytes(source), bytes(place), None, ctypes.c_ulong(flags), None):
        sys.exit(f"Cannot mount {source} in Nix's sandbox: {os.strerror(ctypes.get_errno())}")


def main() -> None:
    require_sandbox()
    split = sys.argv.index("--")
    image, *pairs = map(Path, sys.argv[1:split])
    out = Path(os.environ["out"])  # noqa: SIM112
    out.mkdir()
    os.dup2(os.open(os.environ["jobPath"], os.O_RDONLY), 0)  # noqa: SIM112
    mounts = [(source, inside, False) for source, inside in zip(pairs[::2], pairs[1::2], strict=True)]
    enter(image, [(out.parent, out.parent, True), *mounts])
    os.execv(sys.argv[split + 1], sys.argv[split + 1 :])


if __name__ == "__main__":
    main()
