import pytest

from tests.extensions import Extension

from . import scripted

SERVE = f"import runpy; runpy.run_path({scripted.__file__!r}, run_name='__main__')\n"


@pytest.mark.parametrize(
    ("edited", "in_git", "resumed"),
    [
        (None, False, 6),
        ("serve.py", False, 0),
        ("ci/server/config.json", False, 0),
        ("mounted/weights", False, 0),
        (None, True, 6),
        ("settings/server.yaml", True, 0),
    ],
)
def test_a_broken_run_resumes_unless_what_the_servers_read_has_changed(
    toy, serve, gsm8k, edited, in_git, resumed
):
    candidate = serve(mishaps=[None, None, 400, 400])
    toy.write("serve.py", SERVE)
    toy.write("mounted/weights", "")
    if in_git:
        Extension(toy.root).commit({".gitignore": "/dist/\n/evidence/\n/mounted/\n*.tmp\n"})
    port = scripted.free_port()
    control = {"url": f"http://127.0.0.1:{port}/v1", "command": ["python", "serve.py", str(port)]}
    arms = {"control": control, "candidate": {"url": candidate.url}}
    endpoints = {arm: server | {"contract": {"model": "m"}} for arm, server in arms.items()}
    exam = {"kind": "gsm8k", "questions": 4, "kl_tokens": 0, "mounts": ["mounted"], "endpoints": endpoints}

    code, broken = toy.gate(**exam)
    assert (code, broken.answers) == (3, ())
    if edited:
        toy.write(edited, f"{SERVE}# mended")
    candidate.mishaps.clear()
    candidate.requests.clear()
    _, result = toy.gate(**exam, minutes=90)
    assert (len(result.answers), result.details["resumed"]) == (4, resumed)
    assert len(candidate.requests) == (2 if resumed else 4)
