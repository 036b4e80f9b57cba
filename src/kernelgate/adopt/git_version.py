"""The version of a package that takes it from git's tags. A build sees no tags, so the matrix must state it."""

import re

from packaging.version import InvalidVersion, Version

from kernelgate.config.build_files import BuildFiles
from kernelgate.errors import CannotRun
from kernelgate.git import git

VARIABLE = "SETUPTOOLS_SCM_PRETEND_VERSION"  # hatch-vcs reads it too
FIRST = "0.1.0"
# To require setuptools-scm is not enough: many do so only for its list of files.
ASKS_GIT = re.compile(
    r"""use_scm_version|(import|from) setuptools_scm\b|tool\.setuptools[_-]scm\]|metadata\.setuptools_scm"""
    r"""|source\s*=\s*["']vcs["']"""
)


def variables(files: BuildFiles) -> dict[str, str]:
    """Empty if the package states its version."""
    if "version" in files.table("project") or not ASKS_GIT.search(files.text):
        return {}
    return {VARIABLE: _next_version(files)}


def _next_version(files: BuildFiles) -> str:
    """The release that follows the nearest tag, as setuptools-scm would guess it."""
    try:
        tag = git(files.folder, "describe", "--tags", "--abbrev=0", "--match=*[0-9].[0-9]*")
        last = Version(re.sub(r"^([\w-]+-)?v?(?=\d+\.)", "", tag.strip()))
    except (CannotRun, InvalidVersion):  # no repository yet, or no such tag
        return FIRST
    if last.is_prerelease:
        return last.base_version
    return ".".join(map(str, [*last.release[:-1], last.release[-1] + 1]))
