import shutil

import pytest

from kernelgate.automation import github
from kernelgate.errors import CannotRun, Failed
from kernelgate.git import git
from kernelgate.release.previous import earlier_wheels
from kernelgate.release.promote import promote


@pytest.fixture
def remote(ready, tmp_path, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "token")
    git(tmp_path, "clone", "--bare", str(ready.root), "remote.git")
    ready.git("remote", "add", "origin", str(tmp_path / "remote.git"))
    return tmp_path / "remote.git"


@pytest.fixture
def assets(ready, remote, tmp_path):
    promote(ready.project, "stable")
    github.write_assets(ready.project, "stable", tmp_path / "assets")
    return tmp_path / "assets"


@pytest.mark.parametrize(("refused", "pushed"), [("create", []), ("edit", ["v1.2.3"])])
def test_the_tag_follows_the_upload_and_a_broken_run_can_be_repeated(
    ready, remote, assets, github_releases, monkeypatch, refused, pushed
):
    monkeypatch.setenv("FAKE_GH_REFUSES", refused)
    with pytest.raises(CannotRun, match=f"gh release {refused}"):
        github.publish(ready.project, "stable", assets)
    assert git(remote, "tag").split() == pushed
    monkeypatch.delenv("FAKE_GH_REFUSES")
    for _ in range(2):
        github.publish(ready.project, "stable", assets)
    published = {path.name for path in (github_releases / "v1.2.3").iterdir()}
    assert published == {".notes", *(path.name for path in assets.iterdir())}
    assert git(remote, "tag").split() == ["v1.2.3"]


def test_a_tag_that_someone_pushed_meanwhile_leaves_only_a_draft(ready, remote, assets, github_releases):
    git(remote, "tag", "v1.2.3", "main")
    with pytest.raises(CannotRun, match="already exists"):
        github.publish(ready.project, "stable", assets)
    assert (github_releases / "v1.2.3/.draft").exists()


def test_only_the_promoted_files_are_published(ready, assets, github_releases):
    next(assets.glob("*.whl")).write_text("swapped")
    with pytest.raises(Failed, match="does not hold the files"):
        github.publish(ready.project, "stable", assets)
    ready.git("tag", "--delete", "v1.2.3")
    with pytest.raises(Failed, match="Nothing was promoted"):
        github.publish(ready.project, "stable", assets)
    assert not list(github_releases.iterdir())


def test_the_next_version_fetches_this_release_to_compare_with(ready, assets, github_releases):
    github.publish(ready.project, "stable", assets)
    shutil.rmtree(ready.project.releases)
    assert github.fetch_earlier(ready.project, "sm70") is None
    ready.build("sm70", version="1.3.0")
    assert github.fetch_earlier(ready.project, "sm70") == "v1.2.3"
    assert list(earlier_wheels(ready.project, "sm70", "3.11").glob("demo_sm70-1.2.3-*.whl"))
