"""Sphinx's settings for the manual, which `scripts/docs` builds."""

import sys
from pathlib import Path

_DOCS = Path(__file__).parent
sys.path[:0] = [str(_DOCS / "_extensions"), str(_DOCS.parent / "src")]

import torchrig  # noqa: E402

project = "torchrig"
release = torchrig.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "torchrig_manual"]
myst_heading_anchors = 4
highlight_language = "text"
smartquotes = False  # It would turn the two hyphens of a flag into a dash.

default_role = "literal"  # Docstrings put code in single backquotes.
autodoc_mock_imports = ["torch"]
autodoc_typehints = "none"  # They name private modules.
autodoc_default_options = {"members": True, "undoc-members": True}

html_theme = "furo"
html_title = f"torchrig {release}"
html_show_copyright = False
