"""GSM8K (Cobbe et al. 2021): its problems, their prompts, and the number in an answer."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

NEXT_QUESTION = "Question:"  # where a base model, given raw prompts, has finished its answer

_NUMBER = re.compile(
    r"""(?:(?<![\w)%-])(?P<minus>-))?                 # a sign, but not the minus of 16-3
        [$€£]?(?P<late_minus>(?<=[$€£])-)?
        (?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)? | \d+(?:\.\d+)? | (?<![\w.])\.\d+)
        (?:/(?P<divisor>[1-9]\d*(?:\.\d+)?))?
        (?:\ (?P<scale>thousand|million|billion)\b)?""",
    re.VERBOSE | re.ASCII,
)
_SCALES = {None: 1, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SPELLINGS = (
    (r"(-?)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1\2/\3"),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f])(?=\d{3})", ","),
    (r"\^\{?\d\}?", ""),  # the power of cm^2
    (r"[\u2212\u2013]", "-"),
    (r"\\(?=\$)|\*\*", ""),
)
_STATEMENTS = (
    re.compile(r"^#### *(?P<answer>[-$]*[\d.,/]+) *$", re.MULTILINE),  # not a Markdown heading
    re.compile(r"\\boxed\{(?P<answer>(?:[^{}]|\{[^{}]*\})*)\}"),
    re.compile(
        r"(?:\banswer is\b:?|\banswer:)\s*(?=(?P<answer>.{0,200}?)(?:\.\s|$))", re.IGNORECASE | re.MULTILINE
    ),
)


def extract_answer(text: str) -> Decimal | None:
    """The number that `text` states as its answer (`#### 18`, a box, "the answer is"), or else its last."""
    for pattern, plain in _SPELLINGS:
        text = re.sub(pattern, plain, text)
    for statement in _STATEMENTS:
        stated = statement.findall(text)
        if stated and (number := _NUMBER.search(stated[-1].rpartition("=")[2])):
            return _value(number)
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def _value(number: re.Match[str]) -> Decimal:
    value = Decimal(number["digits"].replace(",", "")) * _SCALES[number["scale"]]
    if number["divisor"]:
        value /= Decimal(number["divisor"])
    return -value if number["minus"] or number["late_minus"] else value


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str


def read_problems(path: Path) -> list[Problem]:
    rows = map(json.loads, path.read_bytes().splitlines())
    return [Problem(row["question"], row["answer"]) for row in rows]


def raw_prompt(shots: list[Problem], problem: Problem) -> str:
    solved = "".join(f"Question: {shot.question}\nAnswer: {shot.solution}\n\n" for shot in shots)
    return f"{solved}Question: {problem.question}\nAnswer:"


def chat_prompt(shots: list[Problem], problem: Problem) -> list[dict[str, str]]:
    turns = []
    for shot in shots:
        turns += [{"role": "user", "content": shot.question}, {"role": "assistant", "content": shot.solution}]
    return [*turns, {"role": "user", "content": problem.question}]
