"""The tests here are of what differs by system. On Linux, torchrig is made to take it for macOS."""

import os

import pytest
import systems


@pytest.fixture
def project(project):
    if systems.IS_LINUX:
        project.env["PYTHONPATH"] += f"{os.pathsep}{systems.LIKE_MACOS}"
    return project
