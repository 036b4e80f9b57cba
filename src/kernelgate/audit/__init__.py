"""Says which GPUs a wheel or library will run on, and whether its labels are true. Its code is never run."""

from kernelgate.audit.report import Report
from kernelgate.audit.survey import audit

__all__ = ["Report", "audit"]
