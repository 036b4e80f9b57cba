"""The gsm8k gate: its problems, and the judgement of the answers."""

from kernelgate.gates.gsm8k.reading import extract_answer

__all__ = ["extract_answer"]
