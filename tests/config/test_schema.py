import json
import re

import jsonschema
import pytest
import yaml

from kernelgate.config.schema import schemas
from tests.extensions import ROOT


class EditorLoader(yaml.SafeLoader):
    """Editors read YAML 1.2, where 1e-2 is a number."""


EditorLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+e-?\d+$"), list("0123456789"))


def test_the_published_schemas_are_current():
    published = {path.name: path.read_text() for path in (ROOT / "schemas").iterdir()}
    assert published == schemas(), "Run `python -m kernelgate.config.schema`."


@pytest.mark.parametrize("name", ["matrix", "policy"])
def test_a_schema_accepts_our_file_and_refuses_an_unknown_key(name):
    schema = json.loads(schemas()[f"{name}.schema.json"])
    settings = yaml.load((ROOT / f"ci/{name}.yaml").read_text(), EditorLoader)
    jsonschema.validate(settings, schema)
    with pytest.raises(jsonschema.ValidationError, match="extra"):
        jsonschema.validate(settings | {"extra": 1}, schema)
