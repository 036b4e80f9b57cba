"""Reads a YAML file into a settings model."""

from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from kernelgate.errors import BadInput


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


S = TypeVar("S", bound=Settings)


def read(path: Path, model: type[S]) -> S:
    """Every scalar is read as text and typed by the model, so `3.10` never becomes 3.1."""
    try:
        return model.model_validate(yaml.load(path.read_bytes(), yaml.BaseLoader))
    except (OSError, yaml.YAMLError, ValidationError) as error:
        raise BadInput(f"{path}: {error}") from None
