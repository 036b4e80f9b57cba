from pathlib import Path

import pytest

from kernelgate.config.policy import Policy
from kernelgate.config.reader import read
from kernelgate.errors import BadInput
from kernelgate.project import Project

LOCAL = "model: {folder: m}, arms: 'a:b', routes: [r]"


def served(control="url: 'http://127.0.0.1:1', contract: {model: m}"):
    return f"endpoints: {{control: {{{control}}}, candidate: {{url: 'http://127.0.0.1:2', contract: {{model: m}}}}}}"


@pytest.fixture
def policy(tmp_path):
    def load(gate):
        (tmp_path / "policy.yaml").write_text(
            f"version: 1\ngates:\n  g: {{{gate}}}\nchannels: {{c: {{targets: [cpu]}}}}"
        )
        return read(tmp_path / "policy.yaml", Policy)

    return load


def test_overrides_apply_to_their_target_alone_however_it_is_spelled(policy):
    loaded = policy(
        f"kind: gsm8k, {LOCAL}, shots: 2, overrides: {{sm_70: {{questions: 8, model: {{folder: n}}}}}}"
    )
    volta, cpu = (loaded.gates_for(target)["g"] for target in ("sm70", "cpu"))
    assert (volta.questions, volta.shots, volta.pins()["model"]) == (8, 2, "n")
    assert (cpu.questions, cpu.pins()["model"]) == (64, "m")


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        (f"kind: gsm8k, {LOCAL}, overrides: {{cpu: {{question: 8}}}}", r"overrides\.cpu\.question"),
        (f"kind: gsm8k, {LOCAL}, overrides: {{cpu: {{questions: 0}}}}", r"overrides\.cpu\.questions"),
        ("kind: tests, overrides: {cpu: {kind: audit}}", "cannot be overridden"),
        ("kind: tests, targets: [sm70], overrides: {cpu: {minutes: 1}}", "not among the gate's targets"),
        (f"kind: gsm8k, {LOCAL}, questions: 1319, first_question: 1", "has 1319 questions"),
        (f"kind: gsm8k, {LOCAL}, kl_tokens: 0", "needs `endpoints`"),
        (f"kind: gsm8k, {LOCAL}, max_kl: inf", "max_kl"),
        ("kind: decode, model: {repo: a/b, revision: main}, arms: 'a:b', routes: [r]", "revision"),
        ("kind: decode, model: {folder: m}", "give either"),
        ("kind: sanitizer", "give either"),
        ("kind: sanitizer, cases: 'a:b', command: [c]", "give either"),
        ("kind: sanitizer, command: [c], skip: ['*']", "`skip` is for `cases`"),
        ("kind: sanitizer, cases: 'a:b', tools: []", "tools"),
        ("kind: sanitizer, cases: 'a:b', kernels: ['ns::gemm']", "kernels"),
        ("kind: sanitizer, cases: 'a:b', exempt: {racecheck: ['']}", "exempt"),
        (f"kind: decode, {LOCAL}, {served()}", "give either"),
        (f"kind: decode, release_floor: 1, {served()}", "serve the last release as the control"),
        (
            "kind: decode, " + served("url: 'http://127.0.0.1:1', contract: {model: m, speculation: MTP}"),
            "differ in speculation",
        ),
        ("kind: decode, " + served("url: 'http://127.0.0.1:2/', contract: {model: m}"), "with itself"),
        ("kind: decode, " + served("url: 'http://me:key@127.0.0.1:1', contract: {model: m}"), "url"),
    ],
)
def test_settings_that_would_mislead_are_refused(policy, gate, message):
    with pytest.raises(BadInput, match=message):
        policy(gate)


def test_every_screen_of_a_gpu_target_is_also_sanitized():
    ours = Project(Path(__file__).parents[2])
    modules = "fp8_batches", "experts_screen", "fp4_screen"
    every_kernel = {f"kernel_checks.{module}:every_kernel" for module in modules}
    for target in ours.matrix.targets.keys() - {"cpu"}:
        gates = ours.policy.gates_for(target)
        screened = {gate.cases for gate in gates.values() if gate.kind == "screen"}
        assert set(gates["sanitizer"].functions) == screened | every_kernel


def test_the_stable_channels_scores_mean_something():
    ours = Project(Path(__file__).parents[2]).policy
    gates = [gate for target in ours.channels["stable"].targets for gate in ours.gates_for(target).values()]
    answers = [gate for gate in gates if gate.kind == "gsm8k"]
    # No mixture is trained, so KL must judge them.
    mixtures = [gate for gate in answers if "experts" in gate.routes]
    assert len(mixtures) == 4 and all(gate.max_kl <= 1e-3 for gate in mixtures)
    exams = [gate for gate in answers if gate not in mixtures]
    assert len(exams) == 3
    assert all(gate.questions * gate.min_score >= 16 for gate in exams)
