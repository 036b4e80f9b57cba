"""An inference server, as a plugin knows it: its name, the versions that have been tested, and its log."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version


class DoesNotFit(Exception):
    """Why the plugin leaves a layer, or a whole model, to the server."""

    def __init__(self, reason: str, details: str = "") -> None:
        """Layers are counted by their reasons, and the log gives the details of the first."""
        super().__init__(reason)
        self.details = details


def reason_of(error: Exception) -> str:
    """Any other error means that the server no longer has something that the plugin reaches for."""
    if isinstance(error, DoesNotFit):
        return str(error)
    first_line = str(error).partition("\n")[0]
    return f"the plugin does not fit this version ({type(error).__name__}: {first_line})"


@dataclass(frozen=True)
class Server:
    name: str
    oldest: tuple[int, int]  # earlier releases have settings that the plugin does not look at
    tested: tuple[str, ...]  # the versions on which our kernels have been seen to overlap safely with its own

    @property
    def logger(self) -> logging.Logger:
        return logging.getLogger(f"{self.name.lower()}.kernelgate")

    @property
    def version(self) -> str:
        return version(self.name.lower()).partition("+")[0]

    def require_a_recent_version(self) -> None:
        """A build from source may bear any number, and so counts as a later version."""
        release = re.fullmatch(r"(\d+)\.(\d+)\.\d+(\.post\d+)?", self.version)
        if release and (int(release[1]), int(release[2])) < self.oldest:
            raise DoesNotFit("it needs {} {}.{} or later".format(self.name, *self.oldest))

    @contextmanager
    def standing_aside_on_error(self) -> Iterator[None]:
        """Nothing that goes wrong in the plugin may stop the server from starting."""
        try:
            yield
        except Exception as error:
            # A server may not have set up its log yet, and anything less than a warning would then be lost.
            self.logger.warning("kernelgate leaves every layer to %s: %s.", self.name, reason_of(error))
