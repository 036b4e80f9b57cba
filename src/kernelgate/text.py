"""Text from tests, models and file names, made safe to store and to show."""

import io
import re
import sys
from typing import Annotated

from pydantic import BeforeValidator

# Control characters but for tab and newline, and the surrogates that stand for bytes that are not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def visible(text: str) -> str:
    """Spells those characters as Python does, so that a terminal shows them and does not obey them."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


Visible = Annotated[str, BeforeValidator(lambda text: visible(text) if isinstance(text, str) else text)]


class _VisibleStream(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(visible(text))
        return len(text)

    def isatty(self) -> bool:
        """So that libraries draw no colours or bars, whose own escapes would be spelt out."""
        return False


def make_output_visible() -> None:
    """For all that this process prints through Python from now on."""
    sys.stdout, sys.stderr = (
        _VisibleStream(stream.buffer, stream.encoding, "backslashreplace", line_buffering=True)
        for stream in (sys.stdout, sys.stderr)
    )
