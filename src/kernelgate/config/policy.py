"""ci/policy.yaml: the gates, and what each release channel needs."""

import hashlib
import json

from pydantic import Field

from kernelgate.config.gates import Gate
from kernelgate.config.reader import Settings


class Channel(Settings):
    targets: tuple[str, ...] = Field(min_length=1)


class Policy(Settings):
    version: int = Field(ge=1, le=1)
    gates: dict[str, Gate] = Field(min_length=1)
    channels: dict[str, Channel] = Field(min_length=1)

    def gates_for(self, target: str) -> dict[str, Gate]:
        return {
            name: gate.for_target(target)
            for name, gate in self.gates.items()
            if gate.targets is None or target in gate.targets
        }

    @property
    def digest(self) -> str:
        """Of what the file says: comments and line endings do not count, nor do keys that a later release adds."""
        said = self.model_dump(mode="json", exclude_unset=True)
        return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()
