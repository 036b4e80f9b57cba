"""Text from tests, models and file names, made safe to store and to show."""

import re

# Control characters but for tab and newline, and the surrogates that stand for bytes that are not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def visible(text: str) -> str:
    """Spells those characters as Python does, so that a terminal shows them and does not obey them."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
