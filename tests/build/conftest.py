import pytest

from tests.extensions import PYTHON, Extension


@pytest.fixture(scope="session")
def bare_lock(tmp_path_factory):
    """Only Python and the system, freshly solved: its images take seconds to make."""
    extension = Extension.scripted(tmp_path_factory.mktemp("bare"), bare="{}")
    extension.run("lock", "build")
    return (extension.root / f"ci/locks/build-py{PYTHON}.json").read_text()


@pytest.fixture
def pure(tmp_path, bare_lock):
    """Makes an extension whose pure wheel holds what a script writes to $OUT."""

    def make(script='echo hello >"$OUT/data"', name="pure", **package):
        return Extension.scripted(tmp_path / name, script, package={"pure": True} | package, bare=bare_lock)

    return make
