"""A Sphinx extension that fills in the command line's page, and follows links out of docs/.

Pages link to files by their paths in the repository, so that the links work there too.
"""

from pathlib import Path

import command_line
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

_ROOT = Path(__file__).resolve().parents[2]
_INCLUDED_BY = {_ROOT / "CHANGELOG.md": "changelog", _ROOT / "CONTRIBUTING.md": "contributing"}


def _fill_in_commands(app: Sphinx, name: str, source: list[str]) -> None:
    if name == "reference/commands":
        source[0] = command_line.filled_in(source[0])


def _follow_links_out(app: Sphinx, tree: nodes.document) -> None:
    """Send a link to the page that includes its file, or else offer the file as a download."""
    for link in list(tree.findall(addnodes.pending_xref)):
        if link.get("refdomain") != "doc" or not Path(link["reftarget"]).is_absolute():
            continue
        file = Path(f"{link['reftarget']}.md")
        if file in _INCLUDED_BY:
            link["reftarget"] = _INCLUDED_BY[file]
        elif not link["reftargetid"]:  # A download has no anchors, so such a link stays broken.
            target = f"/../{file.relative_to(_ROOT).as_posix()}"
            link.replace_self(addnodes.download_reference("", "", *link.children, reftarget=target))


def setup(app: Sphinx) -> None:
    app.connect("source-read", _fill_in_commands)
    app.connect("doctree-read", _follow_links_out, priority=400)  # Before downloads are gathered.
