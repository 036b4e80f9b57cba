"""Progress of long work, as plain lines, since the output is often a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 10


def progress(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    started = shown = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - shown >= SECONDS_BETWEEN_LINES:
            print(f"  {label}: {done} of {total}, {now - started:.0f} s", file=sys.stderr, flush=True)
            shown = now
