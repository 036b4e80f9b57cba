"""The screen gate. An extension describes its screen as a function that yields `Case`s."""

from kernelgate.gates.screen.case import Case

__all__ = ["Case"]
