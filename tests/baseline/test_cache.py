"""The folders that are kept between runs, and which files a build may have read."""

import os

import pytest

from torchrig._baseline.cache import Cache
from torchrig._baseline.sources import Sources


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def fill(cache, name, size):
    entry = cache.hold(name)
    (entry.path / "data").write_bytes(bytes(size))
    return entry


def names(cache):
    return sorted(each.name for each in cache.root.iterdir() if each.is_dir())


def test_the_longest_unused_go_first_and_none_that_is_in_use():
    cache, other = Cache(most_bytes=250), Cache()
    for age, name in enumerate("cbad"):
        (entry := fill(cache, name, 100)).release()
        time = entry.path.stat().st_mtime - 100 * age
        os.utime(entry.path / "size", (time, time))
    other.hold("d")
    cache.close()
    assert names(cache) == ["b-0", "c-0", "d-0"]
    other.close()


def test_two_runs_never_share_an_entry_and_a_killed_runs_is_removed():
    first, second = Cache(), Cache()
    assert fill(first, "a", 1).path != fill(second, "a", 1).path
    fill(first, "killed", 1).lock.release()
    second.close()
    assert names(first) == ["a-0", "a-1"]
    first.close()


def test_a_home_that_cannot_be_written(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    cache = Cache()
    assert fill(cache, "a", 1).path.is_dir()
    cache.close()
    assert not cache.root.exists()


def test_what_a_build_could_read(tmp_path):
    (tmp_path / "setup.py").write_text("from pkg.flags import FLAGS\nrun('tools/tables.py')")
    (tmp_path / "emit.py").write_text("open('out.cu', 'w')")
    sources = Sources(tmp_path, ["setup.py"])
    could = [
        "setup.py",
        "tests/ext.cpp",
        "ops.yaml",
        "k.cu.j2",
        "pkg/flags.py",
        "tools/tables.py",
        "emit.py",
    ]
    others = [
        "README",
        "pkg/ops.py",
        "tests/data.json",
        "conftest.py",
        ".github/ci.yml",
        "docs/a.txt",
    ]
    assert list(filter(sources.could_be_read, could + others)) == could
