import runpy
from pathlib import Path

from rollwise.config.keys import FIELDS

DOCS = Path(__file__).parents[2] / "docs"


def test_the_settings_page_is_current():
    text = (DOCS / "settings.md").read_text(encoding="utf-8")
    page = runpy.run_path(str(DOCS / "make_settings_tables.py"))["page"]
    assert page(text) == text, "Run: python docs/make_settings_tables.py"
    assert [key for key in FIELDS if "." in key and f"| `{key}` |" not in text] == []
