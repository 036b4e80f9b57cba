"""The JSON Schemas of the config files. `python -m kernelgate.config.schema` writes them to schemas/."""

import json
from pathlib import Path

from kernelgate.config.matrix import Matrix
from kernelgate.config.policy import Policy
from kernelgate.files import write_atomic

DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def schemas() -> dict[str, str]:
    return {
        f"{model.__name__.lower()}.schema.json": json.dumps(DIALECT | model.model_json_schema(), indent=2)
        + "\n"
        for model in (Matrix, Policy)
    }


if __name__ == "__main__":
    for name, text in schemas().items():
        write_atomic(Path("schemas", name), text.encode())
