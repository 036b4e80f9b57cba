import json
import os

import pytest
import yaml

from kernelgate.config.policy import Key
from kernelgate.evidence import keys


def test_status_gives_each_cells_reason_and_command(staged):
    staged.build("sm70")
    staged.gate("sm70", "tests", result={"summary": "[bold]12[/] passed\x1b[2J"})
    done = staged.run("status", "stable")
    assert done.returncode == 1
    assert "[bold]12[/] passed" in done.stdout
    assert "\x1b" not in done.stdout
    assert "fix: kernelgate gate sm70 gsm8k\n" in done.stdout
    assert "fix: kernelgate build sm100 && kernelgate gate sm100\n" in done.stdout


def test_status_as_json_and_its_exit_codes(ready):
    assert ready.run("status", "stable").returncode == 0
    everything = ready.run("status", "--json")
    channels = json.loads(everything.stdout)["channels"]
    assert (everything.returncode, channels["stable"]["passed"], channels["rehearsal"]["passed"]) == (
        1,
        True,
        False,
    )
    assert (ready.root / channels["stable"]["builds"][0]["gates"]["tests"]["evidence"]).is_file()
    unknown = ready.run("status", "stabel")
    assert (unknown.returncode, "stable, rehearsal" in unknown.stderr) == (2, True)


def test_a_dry_run_decides_and_changes_nothing(ready):
    assert ready.run("promote", "stable", "--dry-run").returncode == 0
    assert ready.run("promote", "rehearsal", "--dry-run").returncode == 1
    assert (ready.tags(), ready.project.releases.exists()) == ([], False)


def test_keygen_prints_an_entry_for_the_policy(staged, tmp_path):
    done = staged.run("keygen", tmp_path / "new.pem", "7.0")
    (entry,) = yaml.safe_load(done.stdout)["keys"].values()
    assert Key(**entry) == Key(public=keys.load(tmp_path / "new.pem").public_key.keyid, targets=["sm70"])


@pytest.mark.parametrize("folder", ["out/stable", "."])
def test_a_report_in_the_project_leaves_the_tree_clean(ready, folder):
    for _ in range(2):
        assert ready.run("status", "stable", "--report", folder).returncode == 0
    assert (ready.root / folder / "report.html").is_file()
    assert ready.git("status", "--porcelain") == ""


def test_a_file_name_that_is_not_utf8_is_shown_as_a_change(ready):
    (ready.root / os.fsdecode(b"caf\xe9")).touch()
    assert "caf\\udce9" in ready.run("status", "stable", "--report", "out").stdout
