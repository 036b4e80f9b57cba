import math
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from kernelgate.evidence.records import Answer, Check, Timing
from kernelgate.report.pages import render
from kernelgate.report.plot import Axis

HOSTILE = "<script>alert(1)</script> ``` ![x](http://x/y) | `<img src=x>` @all\n```\n# heading <iframe>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def named(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def answer(index, control, candidate, text="Because."):
    texts = {"control_text": text, "candidate_text": text}
    right = {"control_right": control == "7", "candidate_right": candidate == "7"}
    return Answer(index=index, gold="7", control=control, candidate=candidate, **texts, **right)


def timing(name="a", ratio=2.0, low=1.9, high=2.1):
    return Timing(name=name, control_us=10, candidate_us=5, ratio=ratio, low=low, high=high, floor=1.5)


def page(staged, name, **result):
    staged.build("cpu")
    staged.gate("cpu", "gsm8k", "inconclusive")
    staged.gate("cpu", "gsm8k", result=result)
    text = render(staged.verdict("rehearsal"), name)
    return Page(MarkdownIt("commonmark").enable("table").render(text) if name.endswith(".md") else text)


@pytest.mark.parametrize("name", ["report.md", "report.html"])
def test_what_a_model_or_a_gate_wrote_stays_text(staged, name):
    seen = page(
        staged,
        name,
        summary=HOSTILE,
        checks=[Check(name=HOSTILE, outcome="pass", reason=HOSTILE)],
        timings=[timing(HOSTILE)],
        answers=[answer(0, "7", HOSTILE, HOSTILE)],
    )
    assert not {"script", "img", "iframe", "link"} & {tag for tag, _ in seen.tags}
    assert len(seen.named("h1")) == 1
    assert all(link["href"].startswith("#") for link in seen.named("a"))
    assert HOSTILE in seen.text
    assert "1.900 to 2.100" in seen.text


@pytest.mark.parametrize("name", ["report.md", "report.html"])
def test_shows_the_changed_answers_the_repeats_and_the_gaps(staged, name):
    text = page(staged, name, answers=[answer(0, "7", "7"), answer(1, "3", "7"), answer(2, "7", None)]).text
    assert "2 of 3 answers changed" in text
    assert "Question 0" not in text
    assert text.index("Question 2") < text.index("Question 1")
    assert "2 attempts, 1 inconclusive" in text
    assert "kernelgate gate cpu tests" in text


def test_the_markdown_fits_in_release_notes(staged):
    answers = [answer(index, "7", "8", "word " * 1000) for index in range(1319)]
    text = page(staged, "report.md", answers=answers).text
    assert len(text) < 100_000
    assert "The other 1299 are in report.html" in text


def test_the_plot_places_the_interval_around_the_ratio(staged):
    seen = page(staged, "report.html", timings=[timing()])
    lines = {line["class"]: line for line in seen.named("line")}
    (dot,) = seen.named("circle")
    marks = [
        lines["one"]["x1"],
        lines["floor"]["x1"],
        lines["interval"]["x1"],
        dot["cx"],
        lines["interval"]["x2"],
    ]
    places = [0, *(float(mark.removesuffix("%")) for mark in marks), 100]
    assert places == sorted(set(places))


def test_an_unbounded_interval_runs_to_the_edges():
    axis = Axis.around([timing(low=0, high=math.inf)])
    assert (axis.at(0), axis.at(math.inf), axis.at(math.nan)) == (0, 100, 0)
