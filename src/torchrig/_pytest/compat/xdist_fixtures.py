"""A plugin, with xdist's fixtures and marker, for where xdist is not installed."""

import uuid

import pytest


@pytest.fixture(scope="session")
def worker_id(request: pytest.FixtureRequest) -> str:
    """The name of this worker's lane: gw0, gw1 and so on."""
    return str(getattr(request.config, "workerinput", {}).get("workerid", "master"))


@pytest.fixture(scope="session")
def testrun_uid(request: pytest.FixtureRequest) -> str:
    """A name for this run, the same in every worker."""
    return str(getattr(request.config, "workerinput", {}).get("testrunuid", uuid.uuid4().hex))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "xdist_group(name): run these tests in one worker")
