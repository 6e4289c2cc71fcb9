"""A feature lives in its own folder, and the core knows it only by the list."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from projects import ROOT

import torchrig
from torchrig._pytest import features, hooks, marker, registry
from torchrig._pytest.features.leaks.findings import LookForLeaks
from torchrig._pytest.settings import Settings
from torchrig._schedule.findings import Check, Finding, merge_ranks

SOURCE = Path(torchrig.__file__).parent
FEATURES = SOURCE / "_pytest" / "features"


def every_part(side):
    options = (option for feature in registry.features().values() for option in feature.options)
    settings = Settings(threads=0, most_jobs=0, timeout_is_ours=False)
    return registry.parts_for(side, settings.with_values({each.field: "on" for each in options}))


def test_every_folder_is_in_the_list():
    assert {each.parent.name for each in FEATURES.glob("*/__init__.py")} == set(features.NAMES)


@pytest.mark.parametrize(
    ("side", "base"), [("child", hooks.ChildPart), ("controller", hooks.ControllerPart)]
)
def test_each_part_is_of_its_side_and_has_no_misspelt_hook(side, base):
    parts = every_part(side)
    assert len(parts) > 5
    for part in parts:
        assert issubclass(part, base)
        assert {name for name in vars(part) if name.startswith("rig_")} <= set(vars(base))


def test_the_core_calls_every_hook():
    core = (file for file in SOURCE.rglob("*.py") if not file.is_relative_to(FEATURES))
    called = set(re.findall(r"\.(rig_\w+)\(", "".join(file.read_text() for file in core)))
    bases = (hooks.ChildPart, hooks.ControllerPart, hooks.LanePart)
    assert called == {name for base in bases for name in vars(base) if name.startswith("rig_")}


def test_a_finding_must_say_what_it_means_across_ranks():
    class Forgetful(Finding):
        pass

    with pytest.raises(TypeError, match="across_ranks"):
        Forgetful()

    @dataclass
    class Count(Finding):
        number: int

        @classmethod
        def across_ranks(cls, by_rank, shown_rank):
            return cls(sum(each.number for each in by_rank.values()))

    assert merge_ranks([[Count(100), Count(1)], [], [Count(2)]], shown_rank=0) == [Count(3)]


def test_a_run_imports_the_code_of_no_feature_that_needs_a_flag(project):
    project.tests("def test_it(): note([name for name in sys.modules if '.features.' in name])")
    project.rig().assert_passed(1)
    (modules,) = project.notes()
    with_code = {name.split(".")[3] for name in modules if name.count(".") > 3}
    assert with_code == {"coverage", "leaks", "sanitize"}


@pytest.fixture
def with_the_example(project, tmp_path):
    """Give the project a copy of torchrig, with the feature that CONTRIBUTING.md adds."""
    copy = shutil.copytree(SOURCE, tmp_path / "src" / "torchrig")
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    files = re.findall(r"^`src/torchrig/(\S+\.py)`[^`]*?\n\n```py\n(.*?)```", guide, re.S | re.M)
    assert {Path(name).parent.name for name, _ in files} == {"prints"}
    for name, text in files:
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text(text)
    listed = copy / "_pytest" / "features" / "__init__.py"
    listed.write_text(listed.read_text().replace("\n)", '\n    "prints",\n)'))
    project.env["PYTHONPATH"] += f":{copy.parent}"
    return project


def test_the_example_for_contributors_works_with_the_rest(with_the_example):
    project = with_the_example
    project.tests("""
        def test_silent(): pass
        def test_prints(): print("hello")
        @pytest.mark.rig(ranks=2, backend=None)
        def test_one_rank_prints(): os.environ["RANK"] == "1" and print("hi")
    """)
    project.rig("--changed").assert_passed(3)
    run = project.rig("--changed", "--forbid-prints")
    assert run.outcomes == {
        "test_silent": "passed",
        "test_prints": "failed",
        "test_one_rank_prints": "failed",
    }
    assert run.failure("test_prints")["message"] == "it printed 6 characters"
    assert project.repeat(run.tests["test_prints"]["reproduce"]).status == 1
    assert project.rig("--forbid-prints", "-s").status == 4
    refused = project.run("torchrig", "test", "--forbid-prints", "--pdb")
    assert (refused.status, "--forbid-prints needs workers" in refused.output) == (4, True)


def test_one_features_check_does_not_stand_for_anothers():
    class Other(Check):
        pass

    mark = pytest.mark.rig(leaks=True).mark
    item = SimpleNamespace(nodeid="test_it", iter_markers=lambda name: [mark])
    assert "rig(leaks=) was added after collection" in marker.too_late(item, 0, {}, [Other()])
    assert marker.too_late(item, 0, {}, [LookForLeaks(("cpu",))]) is None
