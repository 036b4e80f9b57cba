"""Fits the options of a project's usual run of pytest to a gate, which has a GPU, and may not write in the project."""

import ast
import re
from collections import deque
from collections.abc import Iterator, Sequence

GPU_WORDS = {"gpu", "gpus", "cuda"}
# With one of these, a name is for tests of no GPU, or of several.
OTHER_WORDS = re.compile(r"no[nt]?|without|skip|cpu|multi\w*|dist\w*|two|\d+x?")
BY_EXPRESSION = ("-m", "-k")
BY_PATH = ("--ignore", "--ignore-glob", "--deselect")
REPORTS = re.compile(
    r"--((no-)?cov(-[\w-]+)?|junit-?xml|(self-contained-)?html|log-file[\w-]*|report-log|json-report[\w-]*)"
)


def names_a_gpu(name: str) -> bool:
    """Of a mark, a path or a variable."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    return bool(words & GPU_WORDS) and not any(map(OTHER_WORDS.fullmatch, words))


def without_reports(options: Sequence[str]) -> list[str]:
    """Coverage and the like write files, and test nothing."""
    return [word for option, _, words in _parsed(options) if not REPORTS.fullmatch(option) for word in words]


def with_gpu_tests(options: Sequence[str]) -> list[str]:
    """pytest's `options`, less the parts that leave out tests for needing a GPU."""
    kept: list[str] = []
    for option, value, words in _parsed(options):
        if option in BY_EXPRESSION:
            terms = _terms(value)
            others = [it for it in terms if not (re.fullmatch(r"not \w+", it) and names_a_gpu(it[4:]))]
            kept += words if others == terms else [option, " and ".join(others)] if others else []
        elif not (option in BY_PATH and names_a_gpu(value)):
            kept += words
    return kept


def deselected_marks(options: Sequence[str]) -> list[str]:
    terms = (term for option, value, _ in _parsed(options) if option == "-m" for term in _terms(value))
    return [name for term in terms for name in re.findall(r"\bnot (\w+)", term)]


def _parsed(options: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each option, its value, and the words that spell them."""
    words = deque(options)
    while words:
        word = words.popleft()
        takes_a_value = word in (*BY_EXPRESSION, *BY_PATH) or REPORTS.fullmatch(word)
        if takes_a_value and words and not words[0].startswith("-"):
            yield word, words[0], [word, words.popleft()]
        elif word.startswith(BY_EXPRESSION):
            yield word[:2], word[2:].removeprefix("="), [word]
        else:
            option, _, value = word.partition("=")
            yield option, value, [word]


def _terms(expression: str) -> list[str]:
    """What must all hold for a test to be selected."""

    def split(node: ast.expr, prefix: str = "") -> list[str]:
        match node:
            case ast.BoolOp(op=op, values=values) if isinstance(op, ast.Or if prefix else ast.And):
                return [term for it in values for term in split(it, prefix)]
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return split(operand, "" if prefix else "not ")
        text = ast.get_source_segment(expression, node)
        return [f"{prefix}({text})" if isinstance(node, ast.BoolOp) else f"{prefix}{text}"]

    expression = expression.strip()
    try:
        return split(ast.parse(expression, mode="eval").body)
    except SyntaxError:  # pytest allows more in a name than Python does
        return [expression]
