"""Which libraries outside the working tree may have been built from it."""

import time

import pytest

from torchrig._baseline.strays import Strays
from torchrig._baseline.working_tree import WorkingTree
from torchrig._probes.native import building


@pytest.mark.parametrize("is_torchrigs", [True, False])
def test_a_new_library_is_suspect_unless_torchrig_compiled_it_for_itself(
    tmp_path, monkeypatch, is_torchrigs
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = building.users_cache() / "native" if is_torchrigs else tmp_path / "elsewhere"
    folder.mkdir(parents=True)
    (library := folder / "stacks.so").touch()
    (root := tmp_path / "project").mkdir()

    strays = Strays(WorkingTree(root), since=time.time() - 60)

    assert strays.holds(library) != is_torchrigs


def test_one_folder_of_the_import_path_may_be_inside_another(tmp_path, monkeypatch):
    (inner := tmp_path / "site" / "vendor").mkdir(parents=True)
    (library := inner / "kernels.so").touch()
    (root := tmp_path / "project").mkdir()
    monkeypatch.syspath_prepend(inner)
    monkeypatch.syspath_prepend(inner.parent)

    assert library in Strays(WorkingTree(root), since=time.time() - 60).in_reach
