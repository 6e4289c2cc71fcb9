"""Reading the options, and what each says of itself, with no process."""

import pytest
from _pytest.config import _prepareconfig

from torchrig._cli.test import pytest_arguments
from torchrig._pytest import registry
from torchrig._pytest.controller.repeating.arguments import options_of, sort_by_harm
from torchrig._pytest.controller.settings import read_given, resolve
from torchrig._pytest.features.changed.controller.reading.invocation import Invocation
from torchrig._pytest.features.tolerances import TOLERANCES
from torchrig._pytest.options import Need

OPTIONS = {option.name: option for option in registry.all_options()}


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """Have pytest parse the arguments of `torchrig test` in an empty project, and start nothing."""
    (tmp_path / "pytest.ini").write_text("[pytest]")
    (tmp_path / "test_it.py").write_text("")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    configs = []

    def parse(*words):
        configs.append(_prepareconfig(["-ptorchrig", "-s", *pytest_arguments(list(words))]))
        return configs[-1]

    yield parse
    for config in reversed(configs):
        config._ensure_unconfigure()


def settings_of(config):
    return resolve(config.option, read_given(config, config.option), slots=None)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--max-memory", "lots"], "--max-memory: 'lots' is not a size"),
        (["--max-memory", "512"], "add a unit"),
        (["--timeout", "-1"], "--timeout: '-1' is not a duration"),
        (["-j0"], "--jobs: '0' is not a whole number of at least 1"),
        (["--isolate", "module"], "is not one of worker, file, test"),
        (["--seed", "x"], "--seed: 'x'"),
        (["--json", "."], "is a folder"),
        (["--json", "test_it.py/r.json"], "test_it.py is not a folder"),
        (["--json", "/proc/x/y"], "/proc takes no new files"),
        (["--junitxml", "/proc/x/y"], "--junitxml: cannot write"),
        (["-o", "rig_retries=many"], "rig_retries: 'many'"),
        (["--html", "test_it.py"], "looks like an input; name a .html file"),
        (["--json", "pytest.ini"], "looks like an input"),
        (["--junitxml", "test_it.py::test_it"], "looks like an input"),
        (["--timings", "none.json"], "Run once with --json"),
        (["--changed-ignore", " "], "single quotes"),
        (["--json=same", "--store=same"], "--json"),
        (["--bisect"], "add --against REF"),
        (["--against=a", "--against-python=b"], "--against and --against-python cannot be used"),
        (["--ray=a", "--ranks=2"], "--ranks and --ray cannot be used together"),
        (["--ray=a", "--changed"], "--changed and --ray cannot be used together"),
        (["--ray=a", "--against=b"], "--against and --ray cannot be used together"),
        (["--ray=a", "--build=make"], "--build and --ray cannot be used together"),
        (["--after=r.json", "--changed"], "--after and --changed cannot be used together"),
        (["--after=r.json", "--shard=1/2"], "--after and --shard cannot be used together"),
        (["--shard=1/2", "--lf"], "it cannot go with --lf"),
        (["-o", "rig_traces=true"], "rig_traces: give the dir, and not true"),
    ],
)
def test_a_wrong_argument_is_refused_in_one_line(parse, args, cause):
    with pytest.raises(pytest.UsageError) as refusal:
        settings_of(parse(*args))
    assert [cause in line for line in str(refusal.value).splitlines()] == [True]


def test_a_features_option_is_read_from_a_flag_or_the_configuration(parse):
    assert settings_of(parse())[TOLERANCES] is False
    assert settings_of(parse("--tolerances"))[TOLERANCES] is True
    assert settings_of(parse("-o", "rig_tolerances=yes"))[TOLERANCES] is True
    assert settings_of(parse("-o", "rig_tolerances=yes", "--no-tolerances"))[TOLERANCES] is False


def test_a_repeat_takes_no_configured_option_that_would_choose_other_tests(parse):
    configured = ["-o", "rig_changed=true", "-o", "rig_retries=2", "-o", "rig_leaks=true"]
    settings = settings_of(parse("--after=r.json", *configured))
    assert [settings[OPTIONS[name]] for name in ("changed", "retries", "leaks")] == [False, 0, True]


def test_a_baseline_keeps_what_decides_outcomes_and_drops_the_rest(parse):
    typed = ["--against=main", "--bisect", "--shard=1/2", "--tolerances", "--leaks", "--timeout=5"]
    today = settings_of(parse(*typed))
    baseline = registry.for_a_baseline(today)
    dropped = {name for name, option in OPTIONS.items() if today[option] != baseline[option]}
    assert dropped == {"bisect", "shard", "tolerances"}
    assert registry.is_needed(Need.SINGLE_FILE_WORKERS, today)
    assert not registry.is_needed(Need.SINGLE_FILE_WORKERS, baseline)


def as_typed(option):
    return f"{option.flag}=1" if option.metavar else option.flag


def names_among(words):
    return {word.removeprefix("--rig-").removesuffix("=1") for word in words}


def test_which_options_a_command_keeps_and_a_replay_trusts():
    kept = options_of(map(as_typed, OPTIONS.values()), paths=[])
    trusted = {"jobs", "isolate", "start", "devices", "ranks", "timeout", "max-memory"}
    trusted |= {"hungriest", "leaks", "allow-leak", "tolerances", "sanitize", "reseed"}
    assert names_among(kept) == trusted | {"plan", "ray"}
    assert names_among(sort_by_harm(map(as_typed, OPTIONS.values())).harmless) == trusted


def test_which_options_void_a_stored_pass(parse):
    config = parse("--", *map(as_typed, OPTIONS.values()))
    assert names_among(Invocation(config, "").options) == {
        *("-s", "isolate", "devices", "ranks", "timeout", "max-memory", "seed", "seeds"),
        *("after", "ray", "allow-leak", "tolerances", "traces", "sanitize", "reseed"),
    }


def test_each_option_names_only_others_that_exist():
    assert len(OPTIONS) == len(registry.all_options())
    named = {name for option in OPTIONS.values() for name in option.conflicts}
    named |= {option.requires[0] for option in OPTIONS.values() if option.requires}
    assert {"ray", "against"} <= named <= set(OPTIONS)
