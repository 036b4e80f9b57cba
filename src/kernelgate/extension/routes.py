"""Keeps a screen from comparing torch with torch."""

from collections.abc import Callable

from kernelgate.errors import Failed
from kernelgate.ops.routing import count_routes


def expect_route(call: Callable[[], object], route: str) -> None:
    with count_routes() as taken:
        call()
    if set(taken) != {route}:
        raise Failed(f"a call that should take the {route} route took {', '.join(taken) or 'none'}")
