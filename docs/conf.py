"""Sphinx's settings for `make docs`. The site is the README, and the pages that it lists."""

import re
from typing import Any

project = html_title = "hotloop"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/*.rst"]
exclude_patterns = ["build", "dist", ".*"]

html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"  # Docstrings mark code as Markdown does.
autodoc_inherit_docstrings = False
autodoc_default_options = {"members": True, "undoc-members": True}


def _add_contents(_: Any, name: str, source: list[str]) -> None:
    if name == root_doc:
        pages = re.findall(r"(?m)^\| \[([\w/-]+)\.(?:md|rst)\]", source[0])
        source[0] += "\n```{toctree}\n:hidden:\n" + "\n".join(pages) + "\n```\n"


def setup(app: Any) -> None:
    app.connect("source-read", _add_contents)
