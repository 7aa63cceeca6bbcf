"""Runs the Python examples of each page of the manual, in order, as one program."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(spawn, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert spawn("\n".join([*EXAMPLES[page], "print('done')"])).succeeds().endswith("done")
