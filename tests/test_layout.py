"""The shape of the install. import-linter checks the source's imports."""

import importlib.metadata

from packaging.requirements import Requirement


def test_no_dependency_adds_a_pytest_plugin_to_users_suites():
    pending, installed = ["torchrig"], {}
    while pending:
        distribution = importlib.metadata.distribution(pending.pop())
        if installed.setdefault(distribution.name, distribution) is distribution:
            needs = map(Requirement, distribution.requires or ())
            pending += [r.name for r in needs if not r.marker or r.marker.evaluate({"extra": ""})]
    plugins = [
        name for name, each in installed.items() if each.entry_points.select(group="pytest11")
    ]
    assert (plugins, "torch" in installed) == (["torchrig"], True)
