"""One wheel for several GPUs and builds of torch: from evidence to a release that verifies."""

import json
import os
import shutil
from unittest import mock

import pytest

from kernelgate.build.record import Build, sdist_digests, wheel_digests
from kernelgate.config.variants import Variant
from kernelgate.errors import BadInput, Failed
from kernelgate.evidence import keys, store
from kernelgate.evidence.records import Machine
from kernelgate.release import checksums
from kernelgate.release.promote import promote
from kernelgate.release.verify import check_folder
from tests.staged import DEVICES

MATRIX = """
version: 1
python: [3.11]
torch: [2.10.0+cu128, 2.11.0+cu130]
targets: {gpu: {architectures: [sm70, sm90, sm100]}}
exclude: [{torch: 2.11.0+cu130, architecture: sm70}]
"""
OLD, NEW = Variant("gpu", "3.11", "2.10.0+cu128"), Variant("gpu", "3.11", "2.11.0+cu130")
KEYS = {"7.0": "sm70", "9.0": "sm90", "10.0": "sm100"}


class Wide:
    def __init__(self, staged, **channel):
        self.staged, self.folder = staged, lambda variant: staged.project.dist / variant.folder
        (staged.root / "ci/matrix.yaml").write_text(MATRIX)
        hopper = {"public": keys.generate(staged.keys / "sm90"), "targets": ["sm90"]}
        staged.change_policy(
            gates={"audit": {"kind": "audit"}, "tests": {"kind": "tests"}},
            keys=staged.settings["keys"] | {"sm90-box": hopper},
            channels={"stable": {"targets": ["gpu"]} | channel},
        )
        for variant in (OLD, NEW):
            self.build(variant)
            self.gate(variant, None, gate="audit", key="sm90")

    def build(self, variant):
        (folder := self.folder(variant)).mkdir(parents=True)
        (folder / f"demo-1.0+{variant.torch[-5:]}-cp311-cp311-linux_x86_64.whl").write_text(variant.label)
        (folder / "demo-1.0.tar.gz").write_text("sources")
        record = Build(
            **vars(variant),
            version="1.0",
            commit=self.staged.git("rev-parse", "HEAD"),
            dirty=False,
            engine="docker",
            locks={},
            wheels=wheel_digests(folder),
            sdists=sdist_digests(folder),
            architectures=self.staged.project.matrix.settings(variant).architectures,
        )
        (folder / "build.json").write_text(record.model_dump_json())

    def gate(self, variant, on, outcome="pass", gate="tests", key=None, torch=None):
        software = {"torch build": torch or variant.torch}
        evidence = self.staged.evidence(
            "gpu",
            gate,
            outcome,
            torch=variant.torch,
            wheels=wheel_digests(self.folder(variant)),
            machine=Machine(device=DEVICES[on], capability=on, engine="docker", software=software),
        )
        with mock.patch.dict(os.environ, {keys.KEY_VARIABLE: str(self.staged.keys / (key or KEYS[on]))}):
            store.save(self.staged.project, evidence)

    def complete(self):
        for variant in (OLD, NEW):
            for device in self.staged.project.matrix.devices_of(variant):
                self.gate(variant, device.capability)

    def open_cells(self):
        rows = self.staged.verdict().released
        return {
            (row.variant, row.device.name, it.state) for row in rows for it in row.cells if it.state != "pass"
        }


def test_each_device_of_each_required_variant_must_pass(staged):
    wide = Wide(staged, python=["3.11"])
    wide.gate(OLD, "9.0")
    wide.gate(OLD, "10.0", key="sm90")
    wide.gate(NEW, "9.0", torch=OLD.torch)
    wide.gate(NEW, "7.0")
    assert wide.open_cells() == {
        (OLD, "sm70", "missing"),
        (OLD, "sm100", "untrusted"),
        (NEW, "sm90", "inconclusive"),
        (NEW, "sm100", "stand-in"),
    }
    wide.complete()
    assert staged.reasons() == ""


def test_a_variant_is_left_out_as_a_whole(staged):
    wide = Wide(staged)
    for variant, on in ((OLD, "9.0"), (NEW, "9.0"), (NEW, "10.0")):
        wide.gate(variant, on)
    folder, _ = promote(staged.project, "stable")
    assert [path.name for path in folder.glob("dist/gpu/*")] == [NEW.label]


def test_a_wrong_result_on_one_gpu_outlasts_passes_on_all(staged):
    wide = Wide(staged)
    wide.gate(OLD, "10.0", "fail")
    wide.complete()
    assert wide.open_cells() == {(OLD, "sm100", "fail")}


def test_audit_only_is_said_everywhere_and_hides_no_failure(staged):
    wide = Wide(staged, audit_only=["7.0", "sm_100"], torch=[OLD.torch])
    assert wide.open_cells() == {(OLD, "sm90", "missing")}
    wide.gate(OLD, "9.0")
    folder, _ = promote(staged.project, "stable")
    texts = [(folder / name).read_text() for name in ("report.md", "report.html")]
    for text in (*texts, staged.git("tag", "-n99")):
        assert "hold code for sm70, sm100, which this channel ships untested" in text
    wide.gate(OLD, "7.0", "fail")
    assert wide.open_cells() == {(OLD, "sm70", "fail")}


def test_audit_only_needs_an_audit(staged):
    Wide(staged, audit_only=["sm70", "sm90", "sm100"])
    assert staged.reasons() == ""
    staged.change_policy(gates={"tests": {"kind": "tests"}})
    assert "no audit gate for gpu" in staged.reasons()


def test_a_release_cannot_drop_a_gpu_or_swap_its_sdist(staged, tmp_path):
    Wide(staged, python=["3.11"]).complete()
    folder, _ = promote(staged.project, "stable")
    assert len(check_folder(folder, staged.project.policy).released) == 5

    def fewer_gpus(copy):
        (copy / "ci/matrix.yaml").write_text(MATRIX.replace(", sm100]", "]"))

    def other_sdist(copy):
        home = copy / "dist" / NEW.folder
        (home / "demo-1.0.tar.gz").write_text("other sources")
        record = json.loads((home / "build.json").read_text()) | {"sdists": sdist_digests(home)}
        (home / "build.json").write_text(json.dumps(record))

    def extra_sdist(copy):
        (copy / "dist" / NEW.folder / "demo-1.0.0.tar.gz").write_text("other sources")

    edits = {fewer_gpus: "other architectures", other_sdist: "another sdist", extra_sdist: "has no evidence"}
    for edit, message in edits.items():
        edit(copy := shutil.copytree(folder, tmp_path / edit.__name__))
        checksums.write(copy)
        with pytest.raises(Failed, match=message):
            check_folder(copy, staged.project.policy)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            {"channels": {"stable": {"targets": ["gpu"], "audit_only": ["sm80"]}}},
            "no target of this channel has",
        ),
        ({"channels": {"stable": {"targets": ["gpu"], "torch": ["2.9.1+cu128"]}}}, "has no torch 2.9.1"),
        ({"channels": {"stable": {"targets": ["sm90"]}}}, "has no target 'sm90'"),
        ({"pypi": {}}, "Add `torch`, one of"),
        ({"pypi": {"torch": "2.11.0+cu128"}}, "nothing is built for this torch"),
        ({"pypi": {"target": "gup"}}, "Did you mean 'gpu'"),
    ],
)
def test_a_policy_that_the_matrix_does_not_bear_out(staged, sections, message):
    (staged.root / "ci/matrix.yaml").write_text(MATRIX)
    staged.change_policy(**{"keys": {}, "channels": {"stable": {"targets": ["gpu"]}}} | sections)
    with pytest.raises(BadInput, match=rf"policy.yaml:\d+: .*{message}"):
        staged.verdict()
