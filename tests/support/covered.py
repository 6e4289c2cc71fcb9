"""A small library with tests, and reading what pytest-cov made of them."""

import json

FLAGS = ["-p", "pytest_cov", "--cov=lib", "--cov-branch", "--cov-context=test", "--cov-report=json"]


def write(project, header=""):
    project.env["COVERAGE_CORE"] = "ctrace"  # The default from Python 3.14 has no contexts.
    project.write(".coveragerc", "[json]\nshow_contexts = true")
    project.write("lib/unused.py", "UNUSED = 1")
    project.write(
        "lib/__init__.py",
        """
        SEEN = []
        def sign(x):
            if x > 0:
                return 1
            if x < 0:
                return -1
            return 0
        def again():
            if SEEN:
                return "repeated"
            SEEN.append(1)
    """,
    )
    project.write("lib/late.py", "def half(x):\n    return x / 2")
    project.tests(
        f"{header}\nimport lib\n@pytest.mark.parametrize('x', [1, -1])\ndef test_it(x): lib.sign(x)"
    )
    project.tests("from lib import late\ndef test_late(): late.half(1)", "test_late.py")


def measured(project):
    files = json.loads((project.path / "coverage.json").read_text())["files"]
    keys = ("executed_lines", "missing_lines", "executed_branches", "contexts")
    for file in files.values():
        file["contexts"] = {line: sorted(names) for line, names in file["contexts"].items()}
    return {name: {key: file[key] for key in keys} for name, file in files.items()}
