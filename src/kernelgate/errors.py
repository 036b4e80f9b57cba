"""Errors that reach the user. Each gives the cause, then the fix, and carries an exit code."""


class KernelgateError(Exception):
    exit_code = 1


class Failed(KernelgateError):
    """A check ran and failed, or a release is blocked."""


class BadInput(KernelgateError):
    """An argument, a config file or another input is wrong."""

    exit_code = 2


class CannotRun(KernelgateError):
    """Something that the work needs is missing, or its result was inconclusive."""

    exit_code = 3
