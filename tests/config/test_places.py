import pytest

from kernelgate.config.matrix import Matrix
from kernelgate.config.places import Place
from kernelgate.config.reader import read
from kernelgate.errors import BadInput


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("ssh://box", (None, "box", None, None)),
        (" SSH://me@Box.example:2200/ ", ("me", "Box.example", 2200, None)),
        ("ssh://me@corp@[::1]:22", ("me@corp", "::1", 22, None)),
        ("slurm://login/gpu-long/", (None, "login", None, "gpu-long")),
        ("slurm:///gpu", (None, None, None, "gpu")),
    ],
)
def test_a_place_is_read(text, parts):
    place = Place.parse(text)
    assert (place.user, place.host, place.port, place.partition) == parts


def test_settings_follow_a_question_mark():
    place = Place.parse("slurm:///gpu?folder=/a%20b/c&constraint=x%26y&mem=8G")
    assert (place.folder, dict(place.options)) == ("/a b/c", {"constraint": "x&y", "mem": "8G"})


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("box", "not a place"),
        ("ssh://box\nbox", "not a place"),
        ("ssh://", "not a host"),
        ("ssh://-oProxyCommand=x", "not a host"),
        ("ssh://-l@box", "not a host"),
        ("ssh://box;id", "not a host"),
        ("ssh://$(id)", "not a host"),
        ("ssh://box:0", "not a port"),
        ("ssh://box/scratch", r"\?folder=/scratch"),
        ("ssh://box?gres=gpu:1", "Choose from: folder"),
        ("ssh://box?folder=a%0Ab", "printable"),
        ("ssh://box?folder=a:b", "no colon"),
        ("ssh://box?folder=${{x}}", "as %7B"),
        ("slurm://gpu", "slurm:///PARTITION"),
        ("slurm:///--help", "names no partition"),
        ("slurm:///gpu?prolog=x", "no setting"),
        ("slurm:///gpu?mem=1G&mem=2G", "one value"),
    ],
)
def test_what_is_no_place_is_refused(text, problem):
    with pytest.raises(ValueError, match=problem):
        Place.parse(text)


def test_the_matrix_gives_each_device_its_place(tmp_path):
    def matrix(targets):
        (path := tmp_path / "matrix.yaml").write_text(f"version: 1\npython: ['3.12']\ntargets: {targets}\n")
        return read(path, Matrix)

    good = matrix(
        "{sm70: {place: 'ssh://a'}, gpu: {architectures: [sm80, sm90a], places: {sm90: 'ssh://b'}}}"
    )
    places = [device.place for target in good.targets for device in good.devices(target)]
    assert places == ["ssh://a", None, "ssh://b"]
    for targets, problem in (
        ("{sm70: {place: a}}", r"targets\.sm70\.place: 'a' is not a place"),
        ("{gpu: {architectures: [sm80], place: 'ssh://a'}}", "use `places`"),
        ("{gpu: {architectures: [sm80], places: {sm90: 'ssh://a'}}}", "not among"),
    ):
        with pytest.raises(BadInput, match=problem):
            matrix(targets)
