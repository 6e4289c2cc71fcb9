"""What real projects do that hides an input from a test, as pieces for a generated project.

In each text, `#` stands for the piece's own number. `{a}`, `{b}` and `{c}` are numbers that an edit
may change, and a line that ends in `?x`, `?y` or `?z` is one that an edit may add or take away.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Habit:
    library: str
    """It goes into one of the package's modules, which the expressions call `M`."""
    expressions: tuple[str, ...]
    conftest: str = ""
    files: dict[str, str] = field(default_factory=dict)
    """One with no lines is absent."""
    fixtures: tuple[str, ...] = ()
    at_import: str = ""
    """It goes to the top of one test file."""
    marker: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    needs_an_order: bool = False


HABITS = {
    "functions": Habit(
        "LIMIT# = {a}\ndef inner#(n={b}): return n\n"
        "def outer#():\n    'Says {c}.'\n    return inner#() + LIMIT#",
        ("M.outer#()", "M.inner#(1)", "M.LIMIT#"),
    ),
    "an override": Habit(
        "class Base#:\n    def size(self): return {a}\n    def __len__(self): return {b}\n"
        "class Derived#(Base#):\n    kind = 1\n    def size(self): return {c} + 100 ?x",
        ("M.Derived#().size()", "len(M.Derived#())"),
    ),
    "a table built at import": Habit(
        "def build#(): return [{a}]\nTABLE# = build#()", ("M.TABLE#[0]", "M.build#()")
    ),
    "a registry": Habit(
        "MODELS# = {{}}\ndef register#(f):\n    MODELS#[f.__name__] = f\n    return f",
        ("sorted((k, f()) for k, f in M.MODELS#.items())", "len(M.MODELS#)"),
        files={
            "pkg/vit#.py": "from MODULE import register#\n@register#\ndef vit(): return {a}\n"
            "register#(lambda: {b}) ?y",
            "test_more#.py": "from MODULE import MODELS# as ALL ?z\nALL['own'] = lambda: {c} ?z\n"
            "def test_more(): pass ?z",
        },
        at_import="import pkg.vit# ?x",
    ),
    "a lazy module": Habit(
        "",
        ("pkg.lazy#.WIDTH", "pkg.lazy#.Layer.depth", "pkg.lazy#.make()"),
        files={
            "pkg/lazy#.py": "import importlib\ndef __getattr__(name):\n"
            "    if name.startswith('_'): raise AttributeError(name)\n"
            "    value = getattr(importlib.import_module('pkg.heavy' + '#'), name)\n"
            "    globals()[name] = value\n    return value",
            "pkg/heavy#.py": "WIDTH = {a}\nclass Layer: depth = {b}\ndef make(): return {c}",
        },
        conftest="import pkg.lazy#",
    ),
    "an import inside a function": Habit(
        "def late#():\n    from pkg.late# import VALUE\n    return VALUE",
        ("M.late#()", "__import__('importlib').import_module('pkg.late' + '#').VALUE"),
        files={"pkg/late#.py": "def make(): return {a}\nVALUE = make() + {b}"},
    ),
    "caches": Habit(
        "def slow#(n): return n + {a}\n@functools.lru_cache\ndef cached#(n): return slow#(n)\n"
        "def memoise#(f):\n    kept = {{}}\n    def wrapper(n):\n"
        "        if n not in kept: kept[n] = f(n)\n        return kept[n]\n    return wrapper\n"
        "@memoise#\ndef memo#(n): return n * {b}",
        ("M.cached#(1)", "M.cached#(2)", "M.memo#(1)", "M.memo#(2)"),
    ),
    "a cached singleton": Habit(
        "class Tokenizer#:\n    name = {a}\n    @functools.cached_property\n"
        "    def vocab(self): return {b}\n@functools.cache\ndef tokenizer#(): return Tokenizer#()\n"
        "class Single#:\n    @classmethod\n    def get(cls):\n"
        "        if not hasattr(cls, 'it#'): cls.it# = make#()\n        return cls.it#\n"
        "def make#(): return {c}",
        ("M.tokenizer#().name", "M.tokenizer#().vocab", "M.Single#.get()"),
    ),
    "a module of state": Habit(
        "from pkg import state#\ndef fill#(): return {a}\ndef table#():\n"
        "    if state#.table is None: state#.table = fill#()\n    return state#.table\n"
        "DEEP# = [{{'k': [[None] for _ in range(60)]}}]\nLAST# = DEEP#[0]['k'][-1]\n"
        "def dig#(): return {b}\ndef deep#():\n"
        "    DEEP#[0]['k'][-1][0] = DEEP#[0]['k'][-1][0] or dig#()\n    return 0",
        ("M.table#()", "M.deep#()", "M.LAST#[0]"),
        files={"pkg/state#.py": "table = None"},
        needs_an_order=True,
    ),
    "a shared model": Habit(
        "class Rotary#:\n    cos = None\n    def table(self): return {a}\n    def __call__(self):\n"
        "        self.cos = self.cos or self.table()\n        return self.cos\n"
        "def model#(): return {{'layers': [[Rotary#()]], 'width': {b}}}",
        ("model#['layers'][0][0]()", "model#['width']", "local#['layers'][0][0]()"),
        conftest="@pytest.fixture(scope='session')\ndef model#(): return M.model#()\n"
        "@pytest.fixture(scope='module')\ndef local#(): return M.model#()",
        fixtures=("model#", "local#"),
    ),
    "a fixture that tests change": Habit(
        "def step#(weights): weights.append({a})",
        ("M.step#(weights#)", "sum(weights#)"),
        conftest="@pytest.fixture(scope='session')\ndef weights#(): return [{b}]",
        fixtures=("weights#",),
        needs_an_order=True,
    ),
    "a setting that is left changed": Habit(
        "MODE# = 1\ndef set_mode#(n):\n    global MODE#\n    MODE# = n\ndef mode#(): return MODE#\n"
        "def work#():\n    set_mode#({a}) ?x\n    return 0\nclass Config#: level = 1",
        (
            *("M.set_mode#(1)", "M.set_mode#(2)", "M.mode#()", "M.work#()"),
            *("setattr(M.Config#, 'lev' + 'el', 3)", "M.Config#.level"),
        ),
        needs_an_order=True,
    ),
    "a library that is left patched": Habit(
        "def patch#():\n    colorsys.gamma# = {a} ?x\n    return 0",
        ("M.patch#()", "getattr(colorsys, 'gamma#', 0)"),
        at_import="colorsys.gamma# = {b} ?y",
        needs_an_order=True,
    ),
    "a pool": Habit(
        "def in_pool#(n): return n + {a}\ndef in_thread#(): return {b}",
        ("pytest.pool#.apply(M.in_pool#, [1])", "THREADS.submit(M.in_thread#).result()"),
        conftest="@pytest.hookimpl(specname='pytest_sessionstart')\ndef pytest_start#():\n"
        "    pytest.pool# = multiprocessing.get_context('fork').Pool(1)",
    ),
    "a native thread": Habit(
        "def in_native#(): return {a}", ("in_a_native_thread(M.in_native#)", "M.in_native#()")
    ),
    "data files": Habit(
        "CASES# = pathlib.Path(__file__).parents[1] / 'cases#'\nCASES#.mkdir(exist_ok=True)\n"
        "@functools.cache\ndef golden#(op): return read_natively(f'golden#/{{op}}.bin')",
        (
            "sorted(each.read_text() for each in M.CASES#.glob('*.txt'))",
            *("M.golden#('relu')", "read_natively('golden#/' + 'relu.bin')"),
            "os.path.exists('cases#/b.txt')",
        ),
        files={"cases#/a.txt": "{a}", "cases#/b.txt": "{b} ?x", "golden#/relu.bin": "{c}"},
    ),
    "a file that one test writes": Habit(
        "def save#(folder): (folder / 'saved').write_text('{a}')\n"
        "def load#(folder): return (folder / 'saved').exists() and (folder / 'saved').read_text()",
        ("M.save#(folder#)", "M.load#(folder#)"),
        conftest="@pytest.fixture(scope='session')\n"
        "def folder#(tmp_path_factory): return tmp_path_factory.mktemp('shared')",
        fixtures=("folder#",),
        needs_an_order=True,
    ),
    "new functions": Habit(
        "",
        (
            *("pkg.ops#.run('relu')", "pkg.ops#.largest()", "hasattr(pkg.ops#, 'extra')"),
            *("[n for n in dir(pkg.ops#) if n[0] != '_']", "pkg.ops#.run.__doc__"),
        ),
        files={
            "pkg/ops#.py": "import sys\nfrom math import fsum as extra ?z\n"
            "def run(op):\n    'Runs {a}.'\n"
            "    return getattr(sys.modules[__name__], op + '_fused', int)()\n"
            "def relu_fused(): return {b} ?x\ndef max(a, b): return 0 ?y\n"
            "def largest(): return max(1, 2)"
        },
        conftest="import pkg.ops#",
    ),
    "a star import": Habit(
        "def scale#(backend): return len(backend) + {a}",
        ("M.scale#('')",),
        files={
            "test_eager#.py": "from values import *\nimport pytest, MODULE\n@pytest.fixture\n"
            "def backend(): return 'eager'\ndef test_one(backend): check(M.scale#(backend))\n"
            "def test_two(backend): check(M.scale#(backend) + {b}) ?x",
            "test_fused#.py": "from test_eager# import *\n@pytest.fixture\n"
            "def backend(): return 'f' * {c}",
        },
    ),
    "a skip": Habit(
        "def is_ready#(): return {a} % 2 or os.path.exists('ready#')",
        ("M.is_ready#()", "M.is_ready#() or pytest.skip()"),
        marker="@pytest.mark.skipif(not M.is_ready#(), reason='not ready')",
        files={"ready#": "yes ?x"},
    ),
    "a submodule that another file imports": Habit(
        "",
        ("hasattr(pkg, 'sub#') and pkg.sub#.VALUE",),
        files={
            "pkg/sub#.py": "VALUE = {a}",
            "test_sub#.py": "import pkg.sub# ?x\ndef test_sub(): pass",
        },
    ),
    "subclasses": Habit(
        "class Layer#:\n    size = 0\nclass Norm#:\n    kinds = []\n"
        "    def __init_subclass__(cls): cls.kinds.append(cls.size)",
        ("[each.size for each in M.Layer#.__subclasses__()]", "M.Norm#.kinds"),
        files={
            "pkg/layers#.py": "from MODULE import Layer#, Norm#\n"
            "class Wide(Layer#): size = {a} ?y\nclass Batch(Norm#): size = {b} ?z",
            "test_layers#.py": "import pkg.layers# ?x\ndef test_layers(): pass",
        },
    ),
    "modules that are discovered": Habit(
        "def zoo#():\n    import importlib, pkgutil\n"
        "    folder = os.path.join(os.path.dirname(__file__), 'zoo#')\n"
        "    names = [each.name for each in pkgutil.iter_modules([folder])]\n"
        "    return [importlib.import_module('pkg.zoo#.' + name).size() for name in names]",
        ("M.zoo#()",),
        files={
            "pkg/zoo#/__init__.py": "pass",
            "pkg/zoo#/bert.py": "def size(): return {a}",
            "pkg/zoo#/gpt.py": "def size(): return {b} ?x",
        },
    ),
    "dispatch by type": Habit(
        "@functools.singledispatch\ndef cast#(value): return {a}",
        ("M.cast#(1)", "M.cast#('')"),
        files={
            "pkg/casts#.py": "from MODULE import cast#\ncast#.register(int, lambda _: {b} + 10) ?y",
            "test_casts#.py": "import pkg.casts# ?x\ndef test_casts(): pass",
        },
    ),
    "values in classes": Habit(
        "import dataclasses, enum\nclass Mode#(enum.Enum):\n    FAST = {a}\n"
        "@dataclasses.dataclass\nclass Options#:\n    depth: int = {b}\n"
        "    sizes: list = dataclasses.field(default_factory=lambda: [{c}])",
        ("M.Mode#.FAST.value", "M.Options#().depth", "M.Options#().sizes"),
    ),
    "a shared generator": Habit(
        "def count#():\n    n = 0\n    while True:\n        n += {a}\n        yield n\n"
        "NAMES# = count#()\nimport random\nRANDOM# = random.Random({b})",
        ("next(M.NAMES#)", "M.RANDOM#.random()"),
        needs_an_order=True,
    ),
    "a command": Habit(
        "def command#():\n    import subprocess, sys\n"
        "    return subprocess.check_output([sys.executable, '-m', 'pkg.command#'])",
        ("M.command#()",),
        files={
            "pkg/command#.py": "def main(): print({a}, open('settings#.txt').read())\nmain()",
            "settings#.txt": "{b}",
        },
    ),
    "cases from a file": Habit(
        "def cases#(): return pathlib.Path('cases#.txt').read_text().split()",
        ("M.cases#()",),
        files={
            "cases#.txt": "{a}\n{b} ?x",
            "test_cases#.py": "from values import *\nimport pytest, MODULE\n"
            "@pytest.mark.parametrize('case', [[each] for each in M.cases#()])\n"
            "def test_case(case): check(case)",
        },
    ),
    "a class's set-up": Habit(
        "def weights#(): return [{a}]",
        ("M.weights#()",),
        files={
            "test_class#.py": "from values import *\nimport unittest, MODULE\n"
            "class TestIt(unittest.TestCase):\n    @classmethod\n"
            "    def setUpClass(cls): cls.weights = M.weights#()\n"
            "    def setUp(self): self.weights.append({b}) ?x\n"
            "    def test_one(self): check(self.weights)\n"
            "    def test_three(self): self.weights.append({c}) ?y\n"
            "    def test_two(self): check(self.weights)",
        },
        needs_an_order=True,
    ),
    "a nearer conftest": Habit(
        "",
        ("device#",),
        conftest="@pytest.fixture\ndef device#(): return {a}",
        fixtures=("device#",),
        files={
            "unit#/conftest.py": "import pytest ?x\n@pytest.fixture ?x\n"
            "def device#(): return {b} + 10 ?x",
            "unit#/test_unit#.py": "from values import *\ndef test_unit(device#): check(device#)",
        },
    ),
    "a variable that is left set": Habit(
        "def export#():\n    os.environ['RANK#'] = '{a}' ?x\n    return 0",
        ("M.export#()", "os.getenv('RANK#')", "os.environ.setdefault('RANK#', '{b}')", "ranks#"),
        conftest="@pytest.fixture(scope='session')\ndef ranks#(): os.environ['RANK#'] = '{c}'",
        fixtures=("ranks#",),
        needs_an_order=True,
    ),
    "a patch around each test": Habit(
        "LEVEL# = 0\nSEEN# = []\ndef level#(): return LEVEL#\n"
        "def see#():\n    SEEN#.append({b})\n    return len(SEEN#)",
        ("M.level#()", "M.see#()", "setattr(MODULE, 'LEVEL#', 5)"),
        conftest="@pytest.fixture(autouse=True)\ndef patched#(monkeypatch):\n"
        "    monkeypatch.setattr(MODULE, 'LEVEL#', {a}) ?x\n    yield\n    M.SEEN#.clear() ?y",
        needs_an_order=True,
    ),
    "variables": Habit(
        "AT_IMPORT# = os.environ.get('FIRST#')\n"
        "def settings#(): return {{k.lower(): v for k, v in os.environ.items()}}",
        ("M.AT_IMPORT#", "os.getenv('SECOND#')", "M.settings#().get('third#')"),
        variables={"FIRST#": "{a} ?x", "SECOND#": "{b}", "THIRD#": "{c} ?y"},
    ),
}
