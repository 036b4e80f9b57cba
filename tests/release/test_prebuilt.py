"""Wheels that were built elsewhere, from the pattern to pip. The commands, the audit, git and the keys are real."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

from kernelgate.automation import workflows
from kernelgate.automation.github import write_assets
from kernelgate.build.solve import lock_ids
from kernelgate.errors import BadInput
from kernelgate.release import checksums
from tests.automation.actions import combinations, outputs_of
from tests.release.elsewhere import LINUX, MACOS, WINDOWS, Elsewhere
from tests.release.published import serving


@pytest.fixture
def shop(tmp_path, monkeypatch):
    shop = Elsewhere(tmp_path / "project", tmp_path / "key.pem", monkeypatch)
    shop.start_project()
    return shop


def start_anew_as_on_a_runner(shop):
    for folder in ("dist", "wheelhouse"):
        shutil.rmtree(shop.root / folder)


def test_one_release_holds_them_all_and_says_what_they_are(shop, tmp_path):
    wheels = [shop.drop(tags) for tags in (WINDOWS, MACOS, LINUX, "cp310-cp310-win_amd64")]
    wheels.append(shop.drop("cp311-cp311-manylinux_2_27_x86_64", "1.0+rocm7.1"))
    shop.succeeds("build cpu --verify")
    shop.succeeds("build other")
    shop.succeeds("gate cpu")
    shop.succeeds("gate other audit")
    assert shop.verdict().reasons == [
        "other py3.11 (built elsewhere) tests: missing: never run on these wheels"
    ]
    shop.succeeds("gate --channel stable")
    shown = [shop.succeeds("promote stable"), shop.succeeds("verify releases/v1.0"), shop.git("tag", "-n99")]
    folder = shop.root / "releases/v1.0"
    for text in (*shown, (folder / "report.html").read_text(), (folder / "report.md").read_text()):
        for wheel in wheels:
            (line,) = (it for it in text.splitlines() if "Built elsewhere" in it and wheel.name in it)
            assert ("ungated" in line) == (LINUX not in wheel.name)
    builds = json.loads(shop.succeeds("status --json"))["channels"]["stable"]["builds"]
    assert sorted((it["prebuilt"], bool(it["ungated"])) for it in builds) == [
        (False, False),
        (True, False),
        *[(True, True)] * 4,
    ]
    assert "but for the wheels built elsewhere" in shop.succeeds("verify releases/v1.0 --rebuild")
    assets = {it.name: it.read_bytes() for it in write_assets(shop.project, "stable", tmp_path / "assets")}
    assert all(assets[wheel.name] == wheel.read_bytes() for wheel in wheels)
    assert "built elsewhere, and is left out" in shop.succeeds(
        f"export releases/v1.0 --output {tmp_path}/kernel"
    )

    site = tmp_path / "site"
    shop.succeeds(f"index releases/v1.0 --output {site}")
    front = (site / "index.html").read_text()
    assert (front.count('"state">built elsewhere'), front.count('fail">ungated')) == (5, 4)
    assert json.loads((site / "index.json").read_text())["format"] == 3
    with serving(site) as url:
        for platform, index, wheel in (
            ("win_amd64", "other", wheels[0]),
            ("manylinux_2_28_x86_64 --platform manylinux_2_27_x86_64", "other", wheels[2]),
            ("manylinux_2_27_x86_64", "ungated/other-rocm7.1", wheels[4]),
        ):
            options = "--isolated --disable-pip-version-check download --no-deps --no-cache-dir --python-version 3.11"
            options += f" --platform {platform} "
            options += f"--index-url {url}/simple/stable/{index}/ --dest {tmp_path / wheel.name} toy==1.0"
            subprocess.run([sys.executable, "-m", "pip", *options.split()], check=True)
            assert [it.read_bytes() for it in (tmp_path / wheel.name).iterdir()] == [wheel.read_bytes()]
    shop.succeeds("withdraw v1.0 --reason Bad")
    shop.succeeds(f"index --output {site}")
    assert sum(it.read_text().count('data-yanked="Bad"') for it in site.glob("simple/**/index.html")) == 6
    assert (site / "index.html").read_text().count('fail">ungated') == 4


def test_a_channel_that_does_not_list_them_releases_none(shop):
    shop.configure("ci/policy.yaml", lambda it: it["channels"].update(plain={"targets": ["cpu"]}))
    shop.drop(WINDOWS)
    shop.prepare()
    shop.succeeds("promote plain")
    assert [it.name for it in (shop.root / "releases/plain-v1.0").rglob("*.whl")] == [
        "toy-1.0-py3-none-any.whl"
    ]
    assert "win" not in shop.git("tag", "-n99")


def test_a_channel_needs_a_wheel_for_each_platform_that_it_lists(shop):
    both = ["x86_64", "aarch64"]
    shop.configure("ci/matrix.yaml", lambda it: it["targets"]["other"].update(platforms=both))
    shop.configure("ci/policy.yaml", lambda it: it["channels"]["stable"].update(platforms=both))
    shop.drop(LINUX)
    shop.prepare()
    assert shop.verdict().reasons == ["other has no wheel for aarch64, which the channel lists. Supply one"]


def test_what_a_channel_must_have_for_them(shop):
    def only_tests(policy):
        del policy["gates"]["audit"], policy["channels"]["stable"]["allow_prebuilt"]
        policy["keys"]["box"]["targets"] = ["cpu"]
        policy["channels"]["plain"] = {"targets": ["cpu", "other"]}

    shop.configure("ci/policy.yaml", only_tests)
    shop.succeeds("build cpu --verify")
    shop.succeeds("gate cpu")
    assert "kernelgate build other" in shop.fails("promote plain")
    shop.drop(WINDOWS)
    shop.prepare()
    reasons = "\n".join(shop.verdict().reasons)
    assert all(
        it in reasons
        for it in ("Add `allow_prebuilt: [other]`", "no audit gate for other", "no key for other")
    )
    assert "stays ungated" in shop.fails("gate other tests")
    assert "ungated" in shop.succeeds("promote plain")


@pytest.mark.parametrize(
    ("wheel", "said"),
    [
        ({"name": "stranger"}, "of another package than toy"),
        ({"version": "0.9"}, "older version than 1.0"),
        ({"version": "1.0+g1234567"}, "labelled with another commit"),
        ({"says": "0.9"}, "its metadata says toy 0.9"),
        ({"library": "toy/_C.pyd"}, "tagged macosx_arm64, and holds only .pyd"),
        ({"unlisted": "toy/extra.py"}, "RECORD does not match"),
        ({"tags": "cp310-abi3-win_amd64"}, "pip could take either"),
    ],
)
def test_a_wrong_wheel_is_refused_and_nothing_is_lost(shop, wheel, said):
    shop.drop(WINDOWS)
    shop.succeeds("build other")
    before = checksums.digests(shop.root / "dist")
    shop.drop(**{"tags": MACOS} | wheel)
    assert said in shop.fails("build other")
    assert checksums.digests(shop.root / "dist") == before


def test_a_wheel_whose_build_skipped_the_extension_is_refused(shop):
    shop.drop(WINDOWS, library=None)
    shop.succeeds("build other")  # the package is pure
    shop.configure("ci/matrix.yaml", lambda it: it.update(packages=[{"path": "."}]))
    shop.drop(WINDOWS, library=None)
    assert "holds no compiled code" in shop.fails("build other")
    shop.drop(WINDOWS)
    shop.succeeds("build other")


def test_a_pattern_that_finds_nothing_usable_says_why(shop):
    assert "takes the wheels at wheelhouse/*.whl, and there is none" in shop.fails("build other")
    wheel = shop.drop(WINDOWS)
    whole = wheel.read_bytes()
    wheel.write_bytes(whole[:200])
    assert "truncated or damaged" in shop.fails("build other")
    wheel.write_bytes(whole)
    shop.write({".gitignore": ""})
    assert "Add /wheelhouse/ to .gitignore" in shop.fails("build other")
    shop.succeeds("build cpu")
    for pattern, said in (("dist/**/*.whl", "kernelgate's own output"), ("wheelhouse", "that is a folder")):
        shop.edit("ci/matrix.yaml", "prebuilt: .*", f"prebuilt: {pattern}")
        assert said in shop.fails("build other")


def test_the_verdict_holds_them_to_the_wheels_built_here(shop):
    shop.commit({"pyproject.toml": ""})  # so that nothing spells out the name
    for wheel, said in (
        ({"tags": WINDOWS, "name": "stranger"}, "another package than toy"),
        ({"tags": WINDOWS, "version": "0.9"}, "different versions, 0.9 and 1.0"),
        ({"tags": "py3-none-any", "library": None}, "different wheels called toy-1.0-py3-none-any.whl"),
    ):
        shutil.rmtree(shop.root / "dist/other", ignore_errors=True)
        dropped = shop.drop(**wheel)
        shop.prepare()
        assert said in shop.fails("promote stable")
        dropped.unlink()


def test_wheels_of_an_older_commit_are_refused(shop):
    shop.commit({"toy/kernel.cu": "int one;\n"})
    code = (shop.root / "toy/__init__.py").read_text()
    repaired = f"# start delvewheel patch\nimport os\n# end delvewheel patch\n\n{code}".replace("\n", "\r\n")
    wheel = shop.drop(WINDOWS, code=repaired)
    assert "warning: toy-1.0-cp311-cp311-win_amd64.whl differs" not in shop.succeeds("build other")
    shop.commit({"README.md": "Another text.\n"})
    assert "built at another commit" in shop.fails("status stable")
    shop.succeeds("build other")

    shop.commit({"toy/kernel.cu": "int two;\n"})
    assert "the compiled sources have changed since" in shop.fails("build other")
    shutil.rmtree(shop.root / "dist")
    os.utime(wheel, (0, int(shop.git("log", "-1", "--format=%ct")) - 3600))
    assert "which changed the compiled sources" in shop.fails("build other")
    wheel.touch()
    shop.commit({"toy/__init__.py": code.replace("2 * x", "x + x")})
    assert "holds toy/__init__.py as it was at" in shop.fails("build other")


def test_fewer_wheels_block_until_they_are_given_up(shop):
    shop.drop(WINDOWS)
    macos = shop.drop(MACOS)
    shop.prepare()
    shutil.rmtree(shop.root / "dist/other/py3.11+macosx_arm64")
    assert "not built" in shop.fails("promote stable")
    shop.prepare()
    shop.succeeds("promote stable")
    macos.unlink()
    assert "no longer a wheel for macosx_arm64 with Python 3.11" in shop.fails("build other")

    start_anew_as_on_a_runner(shop)
    shop.raise_version()
    shop.drop(WINDOWS, "1.1")
    shop.prepare()
    assert "no wheel for macosx_arm64 with Python 3.11, which v1.0 had" in shop.fails("promote stable")
    shop.configure(
        "ci/matrix.yaml", lambda it: it.update(exclude=[{"target": "other", "wheels": "*macosx*"}])
    )
    shop.prepare()
    shop.succeeds("promote stable")


@pytest.fixture
def links_rocm(tmp_path):
    link = ["gcc", "-shared", "-xc", os.devnull, "-Wl,--no-as-needed", f"-L{tmp_path}"]
    subprocess.run([*link, "-o", tmp_path / "libamdhip64.so"], check=True)
    subprocess.run([*link, "-lamdhip64", "-o", tmp_path / "_C.so"], check=True)
    return (tmp_path / "_C.so").read_bytes()


@pytest.mark.parametrize(
    ("tags", "kept", "gone", "kind"),
    [
        (LINUX, "+rocm7.1", "", "manylinux_x86_64 with"),
        (LINUX, "", "+rocm7.1", "manylinux_x86_64+rocm with"),
        (WINDOWS, "+cpu", "+cu128", "win_amd64+cuda with"),
        (WINDOWS, "+cu128", "+cpu", "win_amd64 with"),
    ],
)
def test_a_wheel_for_another_gpu_does_not_stand_for_a_lost_one(shop, tags, kept, gone, kind):
    shop.drop(tags, f"1.0{kept}")
    lost = shop.drop(tags, f"1.0{gone}")
    shop.succeeds("build other")
    lost.unlink()
    assert f"no longer a wheel for {kind}" in shop.fails("build other")


@pytest.mark.parametrize(("kept", "gone"), [("pt210", "pt211"), ("cu128", "cu130")])
def test_nor_does_one_for_another_torch(shop, kept, gone):
    shop.configure("ci/matrix.yaml", lambda it: it.update(torch=["2.10.0+cu128", "2.11.0+cu130"]))
    shop.drop(WINDOWS, f"1.0+{kept}")
    lost = shop.drop(WINDOWS, f"1.0+{gone}")
    shop.succeeds("build other")
    lost.unlink()
    assert "with Python 3.11 and torch 2.11.0+cu130. Put it back" in shop.fails("build other")
    shop.configure("ci/matrix.yaml", lambda it: it.update(exclude=[{"torch": "2.11.0+cu130"}]))
    shop.succeeds("build other")


def test_nor_does_one_for_rocm_that_has_no_label(shop, links_rocm):
    shop.drop(LINUX, binary=links_rocm)
    lost = shop.drop(LINUX, "1.0+cu128")
    shop.prepare()
    shop.succeeds("promote stable")
    lost.unlink()
    assert "no longer a wheel for manylinux_x86_64+cuda with" in shop.fails("build other")

    start_anew_as_on_a_runner(shop)
    shop.raise_version()
    shop.drop(LINUX, "1.1", binary=links_rocm)
    shop.prepare()
    assert "no wheel for manylinux_x86_64+cuda with Python 3.11, which v1.0 had" in shop.fails(
        "promote stable"
    )


def test_a_channels_pythons_are_needed_and_the_only_ones(shop):
    shop.configure("ci/policy.yaml", lambda it: it["channels"]["stable"].update(python=["3.11"]))
    shop.drop("cp310-cp310-macosx_11_0_arm64")
    shop.drop("cp310-cp310-win_amd64")
    shop.drop(WINDOWS)
    shop.prepare()
    assert "no wheel for macosx_arm64 with Python 3.11, which the channel lists" in shop.fails(
        "promote stable"
    )
    shop.drop(MACOS)
    shop.prepare()
    shop.succeeds("promote stable")
    assert "cp310" not in shop.git("tag", "-n99")


def test_a_channel_for_one_platform_releases_no_other_linux(shop):
    shop.configure("ci/policy.yaml", lambda it: it["channels"]["stable"].update(platforms=["x86_64"]))
    windows = shop.drop(WINDOWS)
    shop.drop(LINUX.replace("x86_64", "aarch64"))
    shop.prepare()
    assert shop.verdict().passed
    assert list(shop.verdict().prebuilt) == [windows.name]


def test_a_wheel_that_is_swapped_after_gating_needs_its_own_evidence(shop):
    shop.drop(WINDOWS)
    shop.prepare()
    shutil.copy(shop.drop(WINDOWS, binary="other code"), shop.root / "dist/other/py3.11+win_amd64")
    assert "was changed, added or removed after the build" in shop.fails("promote stable")
    shop.succeeds("build other")
    assert "the evidence is for other wheels" in shop.fails("promote stable")


def test_a_wrong_result_is_ended_by_neither_a_rebuild_nor_going_ungated(shop):
    shop.commit({"toy/kernel.cu": "int one;\n", "tests/check.py": "assert not race\n"})
    shop.drop(WINDOWS)
    linux = shop.drop(LINUX)
    shop.prepare()
    with shop.racing():
        shop.fails("gate other tests")
    shop.drop(LINUX, binary="the same sources, built again")
    shop.prepare()
    assert "No later pass erases a wrong result" in shop.fails("promote stable")
    linux.unlink()
    shop.drop(LINUX, "1.0+rocm7")
    shutil.rmtree(shop.root / "dist/other")
    shop.prepare()
    assert "No later pass erases a wrong result" in shop.fails("promote stable")


def test_a_wrong_result_on_linux_blocks_the_same_sources_for_windows(shop):
    shop.commit({"toy/kernel.cu": "int one;\n", "tests/check.py": "assert not race\n"})
    linux = shop.drop(LINUX)
    shop.succeeds("build other")
    with shop.racing():
        shop.fails("gate other tests")
    linux.unlink()
    shutil.rmtree(shop.root / "dist/other")
    shop.drop(WINDOWS)
    shop.succeeds("build other")
    assert "No later pass erases a wrong result" in shop.fails("status stable")


def test_a_release_cannot_be_edited_to_hide_where_they_came_from(shop, tmp_path):
    shop.drop(LINUX)
    shop.prepare()
    shop.succeeds("promote stable")
    folder = shutil.copytree(shop.root / "releases/v1.0", tmp_path / "v1.0")
    shop.git("tag", "--delete", "v1.0")
    matrix, record = folder / "ci/matrix.yaml", folder / "dist/other/py3.11/build.json"
    settings = yaml.safe_load(matrix.read_text())
    settings["targets"]["other"] = {"capability": "9.0"}
    matrix.write_text(yaml.safe_dump(settings))
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"prebuilt": None, "engine": "docker", "verified": True})
    )
    checksums.write(folder)
    assert "built elsewhere, unlike the matrix's" in shop.fails(f"verify {folder}")


def test_each_wheel_is_gated_under_its_own_torch(shop):
    shop.configure("ci/matrix.yaml", lambda it: it.update(torch=["2.10.0+cu128", "2.11.0+cu130"]))
    for label in ("pt210cu128", "cu13torch2.11", "cu126torch2.10"):
        shop.drop(LINUX, f"1.0+{label}")
    shop.succeeds("build other")
    assert {it.parent.name: it.name.split("-")[1] for it in shop.root.glob("dist/other/*/*.whl")} == {
        "py3.11-torch2.10.0-cu128": "1.0+pt210cu128",
        "py3.11-torch2.11.0-cu130": "1.0+cu13torch2.11",
        "py3.11+manylinux_x86_64_cu126torch2_10": "1.0+cu126torch2.10",
    }


def test_a_wheel_that_links_rocm_is_not_gated_on_the_cpu_nor_sent_to_pypi_beside_one_that_is(
    shop, tmp_path, links_rocm
):
    shop.drop(LINUX, binary=links_rocm)
    shop.configure("ci/policy.yaml", lambda it: it.update(pypi={"prebuilt": ["other"]}))
    assert "ungated: no runner can gate a wheel for ROCm" in shop.succeeds("build other")
    shop.drop(LINUX.replace("2_28", "2_17"))
    shop.prepare()
    shop.succeeds("promote stable")
    assert "pip could take either" in shop.fails(f"ci pypi {tmp_path / 'uploads'}")


def test_a_target_that_names_a_gpu_takes_no_wheel_without_its_code(shop):
    shop.configure("ci/matrix.yaml", lambda it: it["targets"]["other"].update(capability="9.0"))
    shop.drop(WINDOWS)
    assert "require sm_90: there are no CUDA kernels" in shop.fails("build other")


def test_they_go_to_pypi_only_if_named(shop, tmp_path):
    for version, pypi, sent in (("1.0", {}, 1), ("1.1", {"prebuilt": ["other"]}, 2)):
        shop.configure("ci/policy.yaml", lambda it, pypi=pypi: it.update(pypi=pypi))
        wheel = shop.drop(WINDOWS, version)
        shop.prepare()
        shop.succeeds("promote stable")
        shop.succeeds(f"ci pypi {tmp_path / version}")
        assert len(list((tmp_path / version).iterdir())) == sent
        wheel.unlink()
        shop.raise_version()


def test_a_build_warns_if_pypi_would_get_nothing(shop):
    shop.configure("ci/policy.yaml", lambda it: it.update(pypi={"wheels": False}))
    assert shop.project.policy_obstacles() == []
    shop.configure("ci/policy.yaml", lambda it: it["channels"]["stable"].update(targets=["other"]))
    assert "PyPI would get nothing" in shop.succeeds("build cpu")


def test_they_need_no_lock_of_their_own_and_no_settings_of_a_build(shop):
    def with_other_names(matrix):
        matrix["environments"] = {"tools": {}, "tested": {}}
        matrix["targets"]["cpu"] = {"build": "tools", "gate": "tested"}

    shop.configure("ci/matrix.yaml", with_other_names)
    assert [it.environment for it in lock_ids(shop.project)] == ["tested", "tools"]
    shop.configure("ci/matrix.yaml", lambda it: it["targets"]["other"].update(env={"A": "b"}))
    with pytest.raises(BadInput, match="compiles nothing"):
        _ = shop.project.matrix


def test_a_channel_for_arm_alone_still_has_a_job_that_takes_them(shop):
    shop.configure(
        "ci/matrix.yaml", lambda it: it["targets"]["other"].update(platforms=["x86_64", "aarch64"])
    )
    arm = {"targets": ["other"], "platforms": ["aarch64"]}
    shop.configure("ci/policy.yaml", lambda it: it["channels"].update(arm=arm))
    jobs = yaml.safe_load(workflows.generate(shop.project)[".github/workflows/release.yml"])["jobs"]
    assert [it["target"] for it in combinations(jobs["build"], {"inputs": {"channel": "arm"}})] == ["other"]


def test_the_release_workflow_builds_takes_and_audits_them_in_one_run(shop):
    shop.configure("ci/matrix.yaml", lambda it: it.update(python=["3.11", "3.12"]))
    shop.commit({workflows.PREBUILT_WORKFLOW: "on: workflow_call\n"})
    files = {
        name: yaml.safe_load(text)
        for name, text in workflows.generate(shop.project).items()
        if name.endswith(".yml")
    }
    jobs = files[".github/workflows/release.yml"]["jobs"]
    assert (jobs["prebuilt"]["uses"], jobs["build"]["needs"]) == (
        f"./{workflows.PREBUILT_WORKFLOW}",
        "prebuilt",
    )
    assert "default_branch" in jobs["prebuilt"]["if"]
    contexts = outputs_of(jobs) | {"inputs": {}}
    assert [it["target"] for it in combinations(jobs["build"], contexts)] == ["cpu", "cpu", "other"]
    (download,) = (it["with"] for it in jobs["build"]["steps"] if it.get("if") == "matrix.target == 'other'")
    assert (download["pattern"], download["path"]) == ("prebuilt-other-*", "wheelhouse")
    pull_request = files[".github/workflows/pull-request.yml"]["jobs"].values()
    assert {it["target"] for job in pull_request for it in combinations(job, {})} == {"cpu"}

    shop.drop(WINDOWS)
    shop.succeeds("build other --python 3.11 --verify")
    gates = [it for it in combinations(jobs["gate"], contexts) if it["target"] == "other"]
    assert [it["arguments"].split()[0] for it in gates if it.get("environment")] == [
        "audit"
    ]  # only that has the key
    for job in gates:
        shop.succeeds(f"gate other {job['arguments']} --channel stable")
    assert all(row.passed for row in shop.verdict().rows if row.prebuilt)
