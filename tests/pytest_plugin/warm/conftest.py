import pytest
from warm_projects import WarmProject


@pytest.fixture
def warm(project):
    made = WarmProject(project)
    yield made
    assert made.command("stop").status == 0
