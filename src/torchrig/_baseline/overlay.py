"""Today's tests, laid over a copy of another commit."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from torchrig._baseline import sources
from torchrig._baseline.building.kept import put_file
from torchrig._baseline.checkout import Checkout, is_same
from torchrig._baseline.working_tree import WorkingTree


def is_a_test_file(name: str) -> bool:
    """A module with doctests is collected too, but is the library's."""
    path = PurePosixPath(name)
    return any(map(sources.is_of_tests, (*path.parts, path.stem))) or path.suffix != ".py"


def tests_in(tree: WorkingTree, given: Iterable[str]) -> set[str]:
    """Add to these files every conftest, and all in a folder such as `tests` that holds one."""
    names = set(given)
    above = {folder for name in names for folder in PurePosixPath(name).parents}
    folders = {each for each in above if sources.is_of_tests(each.name)}
    paths = (PurePosixPath(name) for name in tree.files if (tree.root / name).is_file())
    return names | {
        str(path)
        for path in paths
        if path.name == "conftest.py" or not folders.isdisjoint(path.parents)
    }


def lay_over(checkout: Checkout, tree: Path, tests: set[str]) -> None:
    for name in checkout.differences.removed:
        if Path(name).name == "conftest.py":
            (checkout.copy / name).unlink()
    for name in tests:
        if not is_same(tree / name, checkout.copy / name):
            put_file(tree / name, checkout.copy, name)
