import re

import pytest
from projects import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES
}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_the_python_examples_run(project, page):
    source = "\n".join(EXAMPLES[page])
    if "@torchrig.benchmark" in source:
        run = project.bench(project.write("bench_page.py", source), "--check")
    else:
        run = project.python(source)
    assert run.status == 0, run.output
