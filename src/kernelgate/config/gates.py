"""The `gates` section of ci/policy.yaml."""

from kernelgate.config.reader import Settings


class Gate(Settings):
    kind: str
    targets: tuple[str, ...] | None = None
    """The targets that must pass this gate. All of them, if left out."""

    def for_target(self, target: str) -> "Gate":
        """These settings with the target's overrides applied."""
        return self

    def pins(self) -> dict[str, str]:
        """The inputs (model, dataset) that evidence must name, exactly, to count."""
        return {}
