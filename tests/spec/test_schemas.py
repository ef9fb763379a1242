import json
import subprocess
import sys
from pathlib import Path

from jsonschema import Draft202012Validator

from hutch import events

ROOT = Path(__file__).parents[2]


def validator(name):
    schema = json.loads((ROOT / f"schema/{name}.schema.json").read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_the_schemas_are_those_that_the_models_give(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/write_schemas.py", tmp_path], check=True)
    fresh, kept = (
        {p.name: json.loads(p.read_text()) for p in f.iterdir()} for f in (tmp_path, ROOT / "schema")
    )
    assert fresh == kept, "run `make schema`"


def test_the_spec_schema_takes_what_hutch_takes_and_refuses_a_misspelt_key():
    spec = {"$schema": "x", "name": "a", "cli": "pi", "thinking": "none", "user": 1000, "env": {"N": 1}}
    spec |= {"resources": {"cpu": 2, "memory": "1Gi"}, "network": {"allow": ["example.com"]}}
    validator("agent").validate(spec)
    for change in ({"pakages": []}, {"cli": "vi"}, {"setup": [{"name": "no script"}]}):
        assert not validator("agent").is_valid({**spec, **change})


def test_the_event_schema_tells_events_apart_by_type():
    event = events.Text(text="Hello", seq=1).model_dump(mode="json")
    validator("event").validate(event)
    assert not validator("event").is_valid({**event, "type": "tool_end"})
