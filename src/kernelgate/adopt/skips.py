"""Finds the tests that a suite skips by design, for the gate's `may_skip`.

A skip counts if it depends on the test's parameters, on the hardware, or on a library that cannot be locked. Any
other is left to stop the gate, since it may mean that the wheel's kernels did not load, or were not tried.
"""

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from kernelgate.adopt.pytest_options import names_a_gpu
from kernelgate.adopt.source_tree import optional_module

CONDITIONAL = ("skipif", "skipIf", "skipUnless")
SKIPS = (*CONDITIONAL, "skip", "skipTest", "xfail", "expectedFailure")
MACHINE = re.compile(
    r"device_count|world_size|capabilit|device_(name|properties)|memory|mem_get|b(f|float)16|fp8|hopper|blackwell"
    r"|ampere|sm_?\d|(?<![a-z])(hip|rocm|xpu|npu|mps|arch)(?![a-z])|platform|version|environ|getenv",
    re.IGNORECASE,
)
NEEDS_CUDA = re.compile(
    r"cuda\.is_available|(has|with|use|test)_(cuda|gpu)\b|(cuda|gpu)_available", re.IGNORECASE
)
# A variable such as RUN_GPU_TESTS, which no gate sets.
OPT_IN = re.compile(r"(?:environ|getenv)[^']*'(\w*(?:RUN|TEST|ENABLE)\w*)'")

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Skip:
    test: str  # what follows the file's name in its id: nothing for the whole file
    on_gpu: bool  # if not, it is skipped only for want of a GPU


@dataclass(frozen=True)
class _Scope:
    test: str
    values: dict[str, ast.expr]  # of the names that are assigned so far
    parameters: frozenset[str] = frozenset()


def find(
    module: ast.Module, missing: Collection[str], imported: Iterable[tuple[ast.alias, ast.Module]] = ()
) -> list[Skip]:
    """`missing` are the libraries that the gate will not have. `imported` is what it takes from the project's files."""
    scope = _Scope("", dict(_imported_marks(imported)) | _assigned(module))
    return list(dict.fromkeys(_Finder(module, missing).within(module, scope, [])))


def _imported_marks(imported: Iterable[tuple[ast.alias, ast.Module]]) -> Iterator[tuple[str, ast.expr]]:
    """Each with the values that its condition names."""
    for alias, origin in imported:
        values = _assigned(origin)
        for name in values if alias.name == "*" else values.keys() & {alias.name}:
            parts = list(ast.walk(values[name]))
            if any(isinstance(it, ast.Attribute) and _is_skip(it) for it in parts):
                yield from (
                    (it.id, values[it.id]) for it in parts if isinstance(it, ast.Name) and it.id in values
                )
                yield alias.asname or name, values[name]


class _Finder:
    def __init__(self, module: ast.Module, missing: Collection[str]) -> None:
        self.missing = missing
        self.absent = set[str]()  # the names that are set by an attempt to import one of those
        for attempt in (node for node in module.body if isinstance(node, ast.Try)):
            if self._imports_missing(attempt):
                nodes = list(ast.walk(attempt))
                self.absent |= {it.asname or it.name for it in nodes if isinstance(it, ast.alias)}
                self.absent |= set(_assigned(attempt))

    def within(self, node: ast.AST, scope: _Scope, conditions: list[ast.expr]) -> Iterator[Skip]:
        if isinstance(node, Function | ast.ClassDef):
            scope, conditions = _enter(node, scope), []
            for decorator in node.decorator_list:
                for part in _expanded(decorator, scope):
                    yield from self.within(part, scope, [])
            children: list[ast.AST] = [*node.body]
        elif isinstance(node, ast.Try) and not self._imports_missing(node):
            children = [*node.body, *node.orelse, *node.finalbody]  # an error is no reason by design
        elif isinstance(node, ast.Assign) and not scope.test and ast.unparse(node.targets[0]) != "pytestmark":
            children = [node.value] if optional_module(node.value) else []  # a mark counts where it is used
        elif isinstance(node, ast.Call) and _is_skip(node.func):
            yield from self._judge(scope, [*conditions, *_own_condition(node)])
            return
        elif isinstance(node, ast.Attribute) and _is_skip(node):
            yield from self._judge(scope, conditions)
            return
        elif isinstance(node, ast.If):
            for branch, condition in ((node.body, node.test), (node.orelse, _negated(node.test))):
                for statement in branch:
                    yield from self.within(statement, scope, [*conditions, condition])
            children = [node.test]
        else:
            children = list(ast.iter_child_nodes(node))
        if (optional_module(node) or "").partition(".")[0] in self.missing:
            yield Skip(scope.test, on_gpu=True)
        for child in children:
            yield from self.within(child, scope, conditions)

    def _judge(self, scope: _Scope, conditions: list[ast.expr]) -> Iterator[Skip]:
        parts = [part for condition in conditions for part in _expanded(condition, scope)]
        text = " ".join(map(ast.unparse, parts))
        names = {it.id for part in parts for it in ast.walk(part) if isinstance(it, ast.Name)}
        on_a_gpu = {_given_a_gpu(it, scope.values) for it in conditions}
        if False in on_a_gpu or any(map(names_a_gpu, OPT_IN.findall(text))):
            yield Skip(scope.test, on_gpu=False)
        elif None not in on_a_gpu or MACHINE.search(text) or names & self.absent or text == "True":
            yield Skip(scope.test, on_gpu=True)
        elif NEEDS_CUDA.search(text):
            yield Skip(scope.test, on_gpu=False)
        elif names & scope.parameters:
            yield Skip(scope.test, on_gpu=True)

    def _imports_missing(self, attempt: ast.Try) -> bool:
        modules = [it.module or "" for it in attempt.body if isinstance(it, ast.ImportFrom)]
        modules += [alias.name for it in attempt.body if isinstance(it, ast.Import) for alias in it.names]
        return any(module.partition(".")[0] in self.missing for module in modules)


def _enter(node: Function | ast.ClassDef, outer: _Scope) -> _Scope:
    """A helper or a fixture may skip any test of its class or file."""
    is_class = isinstance(node, ast.ClassDef)
    is_named = "test" in node.name.lower() if is_class else node.name.startswith("test")
    arguments = [] if isinstance(node, ast.ClassDef) else [*node.args.args, *node.args.kwonlyargs]
    return _Scope(
        f"{outer.test}::{node.name}" if is_named else outer.test,
        outer.values if is_class else outer.values | _assigned(node),
        outer.parameters | ({it.arg for it in arguments} - {"self"} if is_named else set()),
    )


def _assigned(node: ast.AST) -> dict[str, ast.expr]:
    """Within it, but not in the functions and classes that it defines. A function may stand for an expression."""
    values: dict[str, ast.expr] = {}
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Assign):
            names = (it.id for target in child.targets for it in ast.walk(target) if isinstance(it, ast.Name))
            values |= dict.fromkeys(names, child.value)
        elif isinstance(child, Function) and (returned := _only_returns(child)):
            values[child.name] = returned
        elif isinstance(child, ast.stmt | ast.ExceptHandler) and not isinstance(
            child, Function | ast.ClassDef
        ):
            values |= _assigned(child)
    return values


def _only_returns(function: Function) -> ast.expr | None:
    body = function.body[bool(ast.get_docstring(function)) :]
    return body[0].value if body and isinstance(body[0], ast.Return) else None


def _expanded(expression: ast.expr, scope: _Scope) -> list[ast.expr]:
    """It, and the values of the names in it."""
    names = dict.fromkeys(it.id for it in ast.walk(expression) if isinstance(it, ast.Name))
    return [expression, *(scope.values[name] for name in names if name in scope.values)]


def _is_skip(node: ast.expr) -> bool:
    if not (isinstance(node, ast.Attribute) and node.attr in SKIPS):
        return False
    owner = ast.unparse(node.value)
    return owner in ("pytest", "pytest.mark", "mark", "unittest") or node.attr == "skipTest"


def _own_condition(call: ast.Call) -> list[ast.expr]:
    name = ast.unparse(call.func)
    if not (name.endswith(CONDITIONAL) or name.endswith("mark.xfail")):
        return []
    given = [*call.args[:1], *(it.value for it in call.keywords if it.arg == "condition")]
    return list(map(_negated, given)) if name.endswith("skipUnless") else given


def _negated(condition: ast.expr) -> ast.expr:
    return ast.UnaryOp(ast.Not(), condition)


def _given_a_gpu(condition: ast.expr, values: dict[str, ast.expr]) -> bool | None:
    """Its truth where CUDA is available. None if that does not decide it."""
    match condition:
        case ast.Call(func=function) if ast.unparse(function).endswith("cuda.is_available"):
            return True
        case ast.Name(id=name) if name in values:
            return _given_a_gpu(values[name], {key: it for key, it in values.items() if key != name})
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return None if (truth := _given_a_gpu(operand, values)) is None else not truth
        case ast.BoolOp(op=how, values=operands):
            truths, deciding = {_given_a_gpu(it, values) for it in operands}, isinstance(how, ast.Or)
            return deciding if deciding in truths else None if None in truths else not deciding
    return None
