"""Write the JSON Schemas of specs and events, into schema/ or the folder that is named."""

import json
import sys
from pathlib import Path

from hutch.events import EVENT
from hutch.spec import AgentSpec

DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "schema"
folder.mkdir(exist_ok=True)
schemas = {
    "agent": AgentSpec.model_json_schema(),
    "event": {"title": "Event", **EVENT.json_schema(mode="serialization")},
}
for name, schema in schemas.items():
    (folder / f"{name}.schema.json").write_text(json.dumps(DIALECT | schema, indent=2) + "\n")
