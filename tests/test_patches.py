"""Each patched name is where `_patches.py` says, and no other file patches anything."""

import ast
import inspect
import itertools
import pkgutil
import re
from pathlib import Path

import pytest

from torchrig import _patches

SOURCE = Path(_patches.__file__).parent
PATCHES = {name: each for name, each in vars(_patches).items() if isinstance(each, _patches.Patch)}
PLACES = [
    (owner, name)
    for each in PATCHES.values()
    if each not in (_patches.CUDA_START, _patches.MEMORY_POOL)  # tests/cuda has a build with these.
    for owner in each.owner.split()
    for name in each.names
]


def has(owner, name):
    """It is the owner's attribute, or one that the owner's code gives to an object."""
    if inspect.isclass(owner) and name.startswith("__"):
        # Any class has these, from `object` or from `type`.
        return owner is object or any(name in vars(base) for base in owner.__mro__[:-1])
    if hasattr(owner, name):
        return True
    try:
        source = inspect.getsource(owner)
    except (TypeError, OSError):  # It has none, so only the attribute itself could do.
        return False
    return bool(re.search(rf"\w\.{name}\b(: [^=\n]+)? =[^=]", source))


@pytest.mark.parametrize(("owner", "name"), PLACES)
def test_the_patched_name_has_not_moved(owner, name):
    assert has(pkgutil.resolve_name(owner), name)


@pytest.mark.parametrize("name", sorted({name for _, name in PLACES}))
def test_a_name_that_had_moved_would_be_missed(name):
    class Emptied:
        pass

    assert not has(Emptied, name)


def test_approx_still_compares_numbers_in_its_own_method():
    assert has(type(pytest.approx(1.0)), "__eq__")


def test_each_has_a_reason_and_a_use():
    body = ast.parse(inspect.getsource(_patches)).body
    explained = [
        first.targets[0].id
        for first, second in itertools.pairwise(body)
        if isinstance(first, ast.Assign) and isinstance(second, ast.Expr)
    ]
    assert explained == list(PATCHES)
    code = "".join(file.read_text() for file in SOURCE.rglob("*.py"))
    assert set(re.findall(r"_patches\.([A-Z0-9_]+)\.", code)) == set(PATCHES)


def test_an_unlisted_name_is_refused_and_a_patch_is_undone():
    class Owner:
        def start(self): ...

    start, instance = Owner.start, Owner()
    with pytest.raises(AssertionError, match="join"):
        _patches.THREAD.put(Owner, join=None)
    with _patches.THREAD.during(Owner, start=1), _patches.THREAD.during(instance, start=2):
        assert (Owner.start, instance.start) == (1, 2)
    assert (Owner.start, vars(instance)) == (start, {})


def stray_patches(source):
    """Find assignments to a module's attribute, or to a private one of an object not our own."""
    tree = ast.parse(source)
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            root = re.match(r"\w*", ast.unparse(node))[0]
            if root in imported or (
                node.attr.startswith("_") and ast.unparse(node.value) != "self"
            ):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
            yield f"setattr({ast.unparse(node.args[0])})"


def test_no_other_file_patches_foreign_code():
    planted = "import torch\ntorch.nn.Module.train = 1\nitem._obj = 2\nsetattr(kind, 'a', 3)"
    assert len(list(stray_patches(planted))) == 3
    files = [file for file in SOURCE.rglob("*.py") if file.name != "_patches.py"]
    found = {each for file in files for each in stray_patches(file.read_text())}
    meant_to_be_set = {"sys.argv", "sys.stdout", "sys.stderr", "setattr(sys)", "setattr(session)"}
    meant_to_be_set |= {"main.__file__", "module.__loader__", "method._torchdynamo_disable"}
    our_own = {
        "setattr(self._state)",
        "graph._torchrig_kinds",
        "peer._follow_at",
        "setattr(self._reporter)",
    }
    our_own |= {"watch._copying", "bench._is_backward", "bench._only_gradient"}
    our_own |= {"devices.current.comes_to_rest", "function.__code__"}
    assert found == meant_to_be_set | our_own
