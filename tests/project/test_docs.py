import ast
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
    and page.name != "detectron2.md"  # The Detectron2 suite runs those.
}


def test_there_are_examples():
    assert {"README.md", "surgery.md", "timm.md"} <= EXAMPLES.keys()


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("package", ["anyangle", "anyangle.extend", "anyangle_timm", "anyangle_detectron2"])
def test_the_api_page_has_every_public_name(package):
    # Read, not imported: Detectron2 may be absent.
    source = Path(importlib.util.find_spec(package).origin).read_text(encoding="utf-8")
    names = ast.literal_eval(source.partition("__all__ = ")[2])
    page = (ROOT / "docs" / ("extending.md" if "." in package else "api.md")).read_text(encoding="utf-8")
    assert not [name for name in names if not re.search(rf"`{name}[`(]", page)]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
