"""A small suite for each plugin of requirements-plugins.txt, and a way to read what it reported."""

import html
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

PLAIN = "def test_a(): pass\ndef test_b(): assert False\ndef test_c(): pass\ndef test_d(): pass"


def nothing(project, run):
    return []


def snapshots(project, run):
    return re.findall(r"# name: (\w+)", (project.path / "__snapshots__/test_it.ambr").read_text())


def html_report(project, run):
    page = (project.path / "report.html").read_text()
    tests = json.loads(html.unescape(re.search(r'data-jsonblob="([^"]*)"', page)[1]))["tests"]
    return sorted(f"{name} {each['result']}" for name, runs in tests.items() for each in runs)


def json_report(project, run):
    tests = json.loads((project.path / ".report.json").read_text())["tests"]
    return sorted(f"{test['nodeid']} {test['outcome']}" for test in tests)


def allure_results(project, run):
    results = [json.loads(file.read_text()) for file in project.path.glob("allure/*-result.json")]
    return sorted(f"{each['name']} {each['status']}" for each in results)


def teamcity_events(project, run):
    found = re.findall(
        r"##teamcity\[(testStarted|testFailed|testFinished) .*? name='(.*?)'", run.output
    )
    return sorted(map(" ".join, found))


def notebook(source):
    cell = {"cell_type": "code", "id": "a", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [cell | {"source": source}]
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5})


@dataclass
class Plugin:
    tried: str
    loaded_as: list[str]
    files: dict[str, str]
    flags: list[str] = field(default_factory=list)
    first_flags: list[str] = field(default_factory=list)
    """For a first run under plain pytest, which writes the files that the tests compare with."""
    said: Callable = nothing
    is_as_under_xdist: bool = False


OTHER_PLUGINS = {
    "allure-pytest": Plugin(
        "Each test has one result.",
        ["allure_pytest"],
        {"test_it.py": PLAIN},
        ["--alluredir=allure", "--clean-alluredir"],
        said=allure_results,
    ),
    "anyio": Plugin(
        "Its tests and its shared fixtures are awaited.",
        ["anyio"],
        {
            "test_it.py": """
                import anyio, pytest
                pytestmark = pytest.mark.anyio
                @pytest.fixture(scope="module")
                def anyio_backend(): return "asyncio"
                @pytest.fixture(scope="module")
                async def one(): yield 1
                async def test_a(one): await anyio.sleep(0)
                async def test_b(one): assert one == 2
            """
        },
    ),
    "inline-snapshot": Plugin(
        "It compares snapshots as under xdist. To write them it needs `pytest --no-rig`, and the run says so.",
        ["inline_snapshot"],
        {
            "test_it.py": """
                from inline_snapshot import snapshot
                def test_a(): assert [2, 3] == snapshot([2, 3])
                def test_b(): assert 1 == snapshot(2)
            """
        },
        is_as_under_xdist=True,
    ),
    "nbmake": Plugin(
        "It runs notebooks.",
        ["nbmake"],
        {"test_good.ipynb": notebook("1"), "test_bad.ipynb": notebook("1 / 0")},
        ["--nbmake"],
    ),
    "pytest-asyncio": Plugin(
        "Its tests and its shared fixtures are awaited.",
        ["asyncio"],
        {
            "test_it.py": """
                import asyncio, pytest, pytest_asyncio
                pytestmark = pytest.mark.asyncio(loop_scope="module")
                @pytest_asyncio.fixture(scope="module", loop_scope="module")
                async def loop(): yield asyncio.get_running_loop()
                async def test_a(loop): assert loop is asyncio.get_running_loop()
                async def test_b(loop): assert not loop
            """
        },
    ),
    "pytest-html": Plugin(
        "Its page has each test once.",
        ["metadata", "html", "html_fixtures"],
        {"test_it.py": PLAIN, "pytest.ini": "[pytest]\naddopts = --html=report.html"},
        said=html_report,
    ),
    "pytest-json-report": Plugin(
        "Its report has each test once.",
        ["metadata", "pytest_jsonreport"],
        {"test_it.py": PLAIN},
        ["--json-report"],
        said=json_report,
    ),
    "pytest-memray": Plugin(
        "Its limit fails a test.",
        ["memray"],
        {
            "test_it.py": """
                import pytest
                @pytest.mark.limit_memory("10 MB")
                def test_a(): bytearray(10**3)
                @pytest.mark.limit_memory("1 MB")
                def test_b(): bytearray(10**7)
            """
        },
        ["--memray"],
    ),
    "pytest-mock": Plugin(
        "Its mocks work, even of what a worker uses itself.",
        ["pytest_mock"],
        {
            "test_it.py": """
                import os
                def test_a(mocker):
                    mocker.patch("os.getpid", return_value=1)
                    mocker.patch("time.monotonic", return_value=1)
                    assert os.getpid() == 1
                def test_b(mocker): mocker.stub().assert_called_once()
            """
        },
    ),
    "pytest-order": Plugin(
        "A file's tests run in its order.",
        ["pytest_order"],
        {
            "test_it.py": """
                import pytest
                SEEN = []
                pytestmark = pytest.mark.rig(group="ordered")
                @pytest.mark.order(2)
                def test_a(): assert SEEN
                @pytest.mark.order(1)
                def test_b(): SEEN.append(1)
            """,
            "test_other.py": "def test_c(): pass",
        },
    ),
    "pytest-regressions": Plugin(
        "It compares with its files.",
        ["pytest-datadir", "regressions"],
        {
            "test_it.py": """
                import os
                def test_a(data_regression): data_regression.check({"n": 1})
                def test_b(data_regression): data_regression.check({"pid": os.getpid()})
            """
        },
        first_flags=["--regen-all"],
    ),
    "syrupy": Plugin(
        "It compares snapshots and finds unused ones. An update keeps those of other shards.",
        ["syrupy"],
        {
            "test_it.py": "".join(
                f"def test_{n}(snapshot): assert [2, 3] == snapshot\n" for n in "abcd"
            )
        },
        first_flags=["--snapshot-update"],
        said=snapshots,
    ),
    "teamcity-messages": Plugin(
        "Each event comes once, which PyCharm needs too.",
        ["pytest-teamcity"],
        {"test_it.py": PLAIN},
        ["--teamcity"],
        said=teamcity_events,
    ),
}
