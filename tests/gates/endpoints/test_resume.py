import pytest

from . import scripted

SERVE = f"import runpy; runpy.run_path({scripted.__file__!r}, run_name='__main__')\n"


@pytest.mark.parametrize(("edited", "resumed"), [(None, 6), ("serve.py", 0), ("ci/helpers/arms.py", 0)])
def test_a_broken_run_resumes_unless_the_code_has_changed(toy, serve, gsm8k, edited, resumed):
    candidate = serve(mishaps=[None, None, 400, 400])
    toy.write("serve.py", SERVE)
    port = scripted.free_port()
    control = {"url": f"http://127.0.0.1:{port}/v1", "command": ["python", "serve.py", str(port)]}
    arms = {"control": control, "candidate": {"url": candidate.url}}
    endpoints = {arm: server | {"contract": {"model": "m"}} for arm, server in arms.items()}
    exam = {"kind": "gsm8k", "questions": 4, "kl_tokens": 0, "endpoints": endpoints}

    code, broken = toy.gate(**exam)
    assert (code, broken.answers) == (3, ())
    if edited:
        toy.write(edited, f"{SERVE}# mended")
    candidate.mishaps.clear()
    candidate.requests.clear()
    _, result = toy.gate(**exam, minutes=90)
    assert (len(result.answers), result.details["resumed"]) == (4, resumed)
    assert len(candidate.requests) == (2 if resumed else 4)
