import json

import pytest

from cli.conftest import hutch  # noqa: F401


@pytest.fixture
def write_task(tmp_path):
    """Writes a task under `tasks`. Its prompt is its name, and it passes if `answer` holds 42."""

    def write(name, files=None, **terms):
        terms = {"prompt": name, "judge": 'cmp answer "$JUDGE/expected"', **terms}
        contents = {"task.json": json.dumps(terms), "judge/expected": "42\n", **(files or {})}
        folder = tmp_path / "tasks" / name
        for path, text in contents.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        return folder

    return write
