"""All use of pytest's private API, but for `Option.configured`, which an idle plugin needs."""

import argparse
import builtins
import contextlib
import importlib.metadata
import io
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
from _pytest import threadexception
from _pytest._code.code import ReprFileLocation as ReprFileLocation
from _pytest.assertion import install_importhook
from _pytest.capture import FDCapture
from _pytest.config import create_terminal_writer, get_config
from _pytest.faulthandler import fault_handler_stderr_fd_key
from _pytest.junitxml import bin_xml_escape, xml_key
from _pytest.runner import runtestprotocol
from _pytest.warnings import catch_warnings_for_item

from torchrig import _patches
from torchrig._process.fork.preload import environment
from torchrig._pytest.messages import ForJunit

_SWITCH_ACTIONS = ("store_true", "store_false", "store_const", "count")


def configuration(config: Any) -> dict[str, object]:
    """All that the configuration file sets."""
    values = config._inicfg if hasattr(config, "_inicfg") else config.inicfg
    return {name: getattr(each, "value", each) for name, each in values.items()}


def is_a_switch(config: Any, flag: str) -> bool:
    """Say whether it is known to take no value. A conftest may not have added its options yet."""
    groups = [*config._parser._groups, config._parser._anonymous]
    for option in (each for group in groups for each in group.options):
        if flag in option.names():
            attributes = option.attrs()
            return attributes.get("nargs") == 0 or attributes.get("action") in _SWITCH_ACTIONS
    return False


def add_short_option(parser: pytest.Parser, *names: str, **attributes: Any) -> None:
    """Add an option with a lower-case short name, which pytest reserves for itself."""
    parser.getgroup("torchrig")._addoption(*names, **attributes)


@contextlib.contextmanager
def rewriting_plugins() -> Iterator[set[str]]:
    """Import plugins as pytest would, with their assertions rewritten. Yield their packages."""
    makers = {entry.dist for entry in importlib.metadata.entry_points(group="pytest11")}
    files = (file for maker in makers if maker is not None for file in maker.files or ())
    plugins = {file.parts[0].removesuffix(".py") for file in files} - {"torchrig"}
    config = get_config([])
    with environment({**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": ""}):
        config.parse(["--noconftest", "-c", os.devnull, "--assert=plain", "-s"], addopts=False)
    hook = install_importhook(config)
    hook.mark_rewrite(*(name for name in plugins if name not in sys.modules))
    try:
        yield plugins
    finally:
        sys.meta_path.remove(hook)
        config._ensure_unconfigure()


def _descriptor_captures(config: pytest.Config) -> list[FDCapture]:
    manager = config.pluginmanager.get_plugin("capturemanager")
    capturing = getattr(manager, "_global_capturing", None)
    streams = (capturing.out, capturing.err) if capturing else ()
    return [stream for stream in streams if isinstance(stream, FDCapture)]


def capture_into(config: pytest.Config, logs: Sequence[int], take: Callable[[Any], str]) -> None:
    """Point capture at these files, and let `take` empty them.

    Starting capture afresh would close streams that logging handlers already hold.
    """
    for capture, log in zip(_descriptor_captures(config), logs, strict=False):
        os.ftruncate(log, 0)
        os.dup2(log, capture.tmpfile.fileno(), inheritable=False)
        _patches.CAPTURE.put(capture, snap=partial(take, capture.tmpfile.buffer))


def uncaptured_output_to(config: pytest.Config, streams: Sequence[int]) -> None:
    """Say where standard output and error go while capture is suspended, as it is now."""
    for descriptor, stream in zip((1, 2), streams, strict=True):
        os.dup2(stream, descriptor)
    for capture, stream in zip(_descriptor_captures(config), streams, strict=False):
        os.dup2(stream, capture.targetfd_save, inheritable=False)
    dumps = config.stash.get(fault_handler_stderr_fd_key, None)
    if dumps is not None:
        os.dup2(streams[1], dumps, inheritable=False)


def own_descriptors(config: pytest.Config) -> list[int]:
    """List what pytest holds open for capture and for stack dumps."""
    captures = _descriptor_captures(config)
    numbers = [
        number for each in captures for number in (each.targetfd_save, each.tmpfile.fileno())
    ]
    if captures:
        capturing = config.pluginmanager.get_plugin("capturemanager")._global_capturing  # type: ignore[union-attr]
        numbers.append(capturing.in_.targetfd_save)
    dumps = config.stash.get(fault_handler_stderr_fd_key, None)
    return numbers if dumps is None else [*numbers, dumps]


def has_own_descriptors(config: pytest.Config) -> bool:
    """Say whether those are all still open."""
    try:
        for descriptor in own_descriptors(config):
            os.fstat(descriptor)
    except (OSError, ValueError):
        return False
    return True


def cache_folder(config: pytest.Config) -> Path:
    """It is needed before pytest's own cache is set up."""
    named = configuration(config).get("cache_dir", ".pytest_cache")
    with contextlib.suppress(ValueError):  # The cache's plugin is off.
        named = config.getini("cache_dir")
    return config.rootpath / os.path.expandvars(os.path.expanduser(str(named)))


def basetemp(config: pytest.Config) -> Path | None:
    factory: pytest.TempPathFactory | None = getattr(config, "_tmp_path_factory", None)
    return None if factory is None else factory.getbasetemp()


def set_basetemp(config: pytest.Config, path: Path | None) -> None:
    factory = getattr(config, "_tmp_path_factory", None)
    if factory is not None and factory._given_basetemp != path:
        _patches.TEMP_PATHS.put(factory, _given_basetemp=path, _basetemp=None)


def share_basetemp(config: pytest.Config) -> None:
    """Have each process with this base folder make the same folders in it, and remove none."""
    factory = getattr(config, "_tmp_path_factory", None)
    if factory is None:
        return
    base = factory._given_basetemp
    made: Counter[str] = Counter()

    def mktemp(basename: str, numbered: bool = True) -> Path:
        name = factory._ensure_relative_to_basetemp(basename)
        path = base / f"{name}{made[name] if numbered else ''}"
        path.mkdir(0o700, exist_ok=True)
        made[name] += 1
        return Path(path)

    base.mkdir(0o700, exist_ok=True)
    _patches.TEMP_PATHS.put(factory, _basetemp=base, _retention_policy="all", mktemp=mktemp)


def leave_conftests_out(config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Load no conftest here, and accept the flags and settings that one may have added."""
    config.known_args_namespace.noconftest = True
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS}
    unknown = parser.parse_known_and_unknown_args(args)[1]
    flags = {word.partition("=")[0]: word for word in unknown if word.startswith("-")}
    for flag, word in flags.items():
        following = [*args, "-"][args.index(word) + 1] if word in args else "-"
        is_apart = following.startswith("-") or os.path.exists(following.partition("::")[0])
        action = "store_true" if word == flag and is_apart else "store"
        add_short_option(parser, flag, action=action, dest=f"of_conftest{flag}", **hidden)
    for name in config._get_unknown_ini_keys():
        parser.addini(name, "")


def tear_down(item: pytest.Item, upcoming: pytest.Item | None) -> pytest.TestReport:
    """Finish a test's teardown, keeping only the fixtures that `upcoming` shares."""
    config = item.config

    def finish() -> None:
        __tracebackhide__ = True
        manager = config.pluginmanager.get_plugin("capturemanager")
        with contextlib.ExitStack() as stack:
            if manager is not None:
                with contextlib.suppress(OSError):  # The test has closed its descriptors.
                    stack.enter_context(manager.item_capture("teardown", item))
            item.session._setupstate.teardown_exact(upcoming)

    with recording_warnings(item):
        stops = (KeyboardInterrupt, pytest.exit.Exception)
        call = pytest.CallInfo.from_call(finish, "teardown", reraise=stops)
    return pytest.TestReport.from_item_and_call(item, call)


def keeping_shared_fixtures(item: pytest.Item) -> contextlib.AbstractContextManager[None]:
    """Tear down only the test's own fixtures, though hooks still see the real next item."""
    state: Any = item.session._setupstate
    own_only = partial(state.teardown_exact, item.parent)
    return _patches.SETUP_STATE.during(state, teardown_exact=lambda nextitem: own_only())


def run_unseen(item: pytest.Item) -> list[pytest.TestReport]:
    """Run a test under its warning filters, but tell no reporter."""
    with recording_warnings(item, record=False):
        return runtestprotocol(item, log=False, nextitem=None)


def has_thread_exceptions(config: pytest.Config) -> bool:
    key = getattr(threadexception, "thread_exceptions", None)
    return key is not None and bool(config.stash.get(key, None))


def report_stray_exceptions(config: pytest.Config) -> None:
    """Those of threads and finalizers. Before 8.4, pytest does not look at the end."""
    for plugin, name in (
        ("threadexception", "collect_thread_exception"),
        ("unraisableexception", "collect_unraisable"),
    ):
        getattr(config.pluginmanager.get_plugin(plugin), name, id)(config)


def fixture_names(item: pytest.Item) -> set[str]:
    """With those that it has asked for as it ran."""
    return set(getattr(getattr(item, "_request", None) or item, "fixturenames", ()))


def is_autouse(fixturedef: Any, request: Any) -> bool:
    item = request._pyfuncitem
    test = item if pytest.version_tuple >= (8, 1) else item.nodeid
    return fixturedef.argname in request._fixturemanager._getautousenames(test)


def forget_failure() -> None:
    """Drop the frames that pytest keeps for a debugger."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)


def forget_run(item: pytest.Item) -> None:
    """Drop all that pytest keeps of a finished test."""
    forget_failure()
    vars(builtins).pop("_", None)
    item.user_properties.clear()
    instance = vars(item).pop("_instance", getattr(vars(item).get("_obj"), "__self__", None))
    if instance is not None and type(instance) is getattr(item, "cls", None):
        _patches.TEST_FUNCTION.put(item, _obj=None)
    vars(item).pop("_excinfo", None)
    logging_plugin = item.config.pluginmanager.get_plugin("logging-plugin")
    if logging_plugin is not None:
        logging_plugin.caplog_handler.reset()
        logging_plugin.report_handler.reset()


def doctest_restorer(item: pytest.Item) -> Callable[[], object]:
    """A doctest's run empties its namespace; return a function that fills it again."""
    namespace = item.dtest.globs if isinstance(item, pytest.DoctestItem) else {}
    return partial(namespace.update, dict(namespace))


@contextlib.contextmanager
def recording_warnings(item: pytest.Item, *, record: bool = True) -> Iterator[None]:
    if item.config.pluginmanager.has_plugin("warnings"):
        nobody: Any = SimpleNamespace(pytest_warning_recorded=SimpleNamespace(call_historic=dict))
        with catch_warnings_for_item(
            item.config, item.ihook if record else nobody, "runtest", item
        ):
            yield
    else:
        yield


def relay_junit(config: pytest.Config, post: Callable[[ForJunit], None]) -> None:
    """Give pytest's `record_*` fixtures something to write to: the real file is elsewhere."""

    def add(test_id: object, name: str, value: object) -> None:
        post(ForJunit(None if test_id is None else str(test_id), str(name), str(value)))

    if getattr(config.option, "xmlpath", None):
        relay: Any = SimpleNamespace(
            family=config.getini("junit_family"),
            add_global_property=partial(add, None),
            node_reporter=lambda test_id: SimpleNamespace(add_attribute=partial(add, test_id)),
        )
        config.stash[xml_key] = relay


def add_to_junit(config: pytest.Config, entry: ForJunit) -> None:
    xml = config.stash[xml_key]
    if entry.test_id is not None:
        xml.node_reporter(entry.test_id).add_attribute(entry.name, entry.value)
    elif (entry.name, entry.value) not in xml.global_properties:  # Each worker may say it.
        xml.add_global_property(entry.name, entry.value)


def add_error_to_junit(config: pytest.Config, name: str, text: str) -> None:
    xml = config.stash.get(xml_key, None)
    if xml is not None:
        case = xml.node_reporter(name)
        case.attrs.update(classname="torchrig", name=name)
        case._add_simple("error", bin_xml_escape(text.partition("\n")[0]), text)


def remove_junit_relay(config: pytest.Config) -> None:
    if xml_key in config.stash:
        del config.stash[xml_key]


def mend_subtest(report: Any, data: dict[str, Any]) -> None:
    """pytest takes the repr of a subtest's parameters again as it reads them: n=1 turns n='1'."""
    if "_subtest.context" in data:
        report.context.kwargs.update(data["_subtest.context"]["kwargs"])


@contextlib.contextmanager
def writing_to_text(reporter: Any) -> Iterator[io.StringIO]:
    text = io.StringIO()
    with _patches.REPORTER.during(reporter, _tw=create_terminal_writer(reporter.config, text)):
        yield text


@contextlib.contextmanager
def flushing_on_request(reporter: Any) -> Iterator[Callable[[], object]]:
    flush = reporter._tw.flush
    with _patches.WRITER.during(reporter._tw, flush=bool):
        yield flush


@contextlib.contextmanager
def copying_output(reporter: Any) -> Iterator[io.StringIO]:
    """Keep a copy of what the reporter writes, without its colours."""
    copy = io.StringIO()
    write = reporter._tw.write

    def write_twice(text: str, **options: bool) -> None:
        copy.write(text)
        write(text, **options)

    with _patches.WRITER.during(reporter._tw, write=write_twice):
        yield copy


def listing(reporter: Any, items: Sequence[pytest.Item]) -> str:
    """Return what `--collect-only` prints."""
    with writing_to_text(reporter) as text:
        reporter._printcollecteditems(items)
    return text.getvalue()


def count_in_last_line(reporter: Any, words: str, count: int = 1) -> None:
    if reporter is not None and count:
        reporter._add_stats(words, [SimpleNamespace(nodeid="", when=None)] * count)


def announce_collection(reporter: Any, selected: int, deselected: Sequence[object]) -> None:
    """Print "collected N items" for items that live in another process."""
    _patches.REPORTER.put(reporter, _numcollected=selected + len(deselected))
    if deselected:
        reporter.pytest_deselected(deselected)
    reporter.report_collect(True)


def fixture_instance_name(fixturedef: Any, request: Any) -> str:
    """Name one value of a shared fixture, in a way that holds in every process."""
    return f"{request.node.nodeid}::{fixturedef.argname}[{request.param_index}]"


def unreported_errors(item: pytest.Item) -> list[BaseException]:
    """Return what a unittest test has raised, while its `tearDown` is still to end."""
    return [each.value for each in vars(item).get("_excinfo") or ()]
