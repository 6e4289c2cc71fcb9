"""Edits after which a name leads elsewhere, though no code that the test ran has changed."""

import pytest
from edits import goes_red, selected

STEP = "class Module:\n    def test_step(self): return 1"
MODEL = "import lib\nclass TestModel(lib.Module):\n    size = 1\n{}\n"
BASES = (
    "class TestRoot:\n    def test_it(self): pass\nclass MiddleTests(TestRoot):\n    size = 1\n{}\n"
    "class TestLeaf(MiddleTests):\n    def test_it(self): super().test_it()"
)
STEPS = "def test_it(): assert lib.run(TestModel()) == 1"

# The files of a project, and then those that an edit writes.
CASES = {
    "a model gains a test_step": (
        {
            "lib.py": f"{STEP}\n    def __init__(self): pass\ndef run(m): return m.test_step()",
            "test_it.py": MODEL.format("") + STEPS,
        },
        {"test_it.py": MODEL.format("    def test_step(self): return 2") + STEPS},
    ),
    "a base class gains the test that super() finds": (
        {"test_it.py": BASES.format("")},
        {"test_it.py": BASES.format("    def test_it(self): 1 / 0")},
    ),
    "a namespace package gains an __init__": (
        {"ns/norm.py": "EPS = 1", "test_it.py": "def test_it():\n    from ns.norm import EPS"},
        {"ns/__init__.py": "1 / 0"},
    ),
    "a namespace package gains a module in an earlier folder": (
        {
            "pytest.ini": "[pytest]\npythonpath = first second",
            "first/ns/other.py": "",
            "second/ns/norm.py": "EPS = 1",
            "test_it.py": "from ns import norm\ndef test_it(): assert norm.EPS == 1",
        },
        {"first/ns/norm.py": "EPS = 2"},
    ),
    "another folder's helper is imported first": (
        {
            "a/util.py": "SIZE = 1",
            "a/test_a.py": "def test_a(): pass",
            "b/util.py": "SIZE = 2",
            "b/test_b.py": "import util\ndef test_b(): assert util.SIZE == 2",
        },
        {"a/test_a.py": "import util\ndef test_a(): pass"},
    ),
    "another file no longer extends the import path": (
        {
            "tools/convert.py": "",
            "test_a.py": "import sys\nsys.path.insert(0, 'tools')",
            "test_b.py": "def test_b(): import convert",
        },
        {"test_a.py": "import sys"},
    ),
    "another file no longer imports a library's submodule": (
        {
            "test_a.py": "import wsgiref.util",
            "test_b.py": "import wsgiref\ndef test_b(): wsgiref.util",
        },
        {"test_a.py": ""},
    ),
    "the exports change places": (
        {
            "lib.py": "__all__ = ['a', 'b']",
            "test_it.py": "import lib\ndef test_it(): assert lib.__all__ == sorted(lib.__all__)",
        },
        {"lib.py": "__all__ = ['b', 'a',]"},
    ),
    "an import makes an annotation's text a type": (
        {
            "lib.py": "def f(x: 'List'): pass",
            "test_it.py": "import lib, pytest, typing\n@pytest.mark.xfail(strict=True)\n"
            "def test_it(): typing.get_type_hints(lib.f)",
        },
        {"lib.py": "from typing import List\ndef f(x: 'List'): pass"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_edit_is_not_missed(project, case):
    before, after = CASES[case]
    for name, text in before.items():
        project.write(name, text)
    selected(project)
    for name, text in after.items():
        project.write(name, text)
    goes_red(project)
