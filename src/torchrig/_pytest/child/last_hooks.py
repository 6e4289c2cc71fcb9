"""Letting the hooks at the end of a session see what this worker's tests have left."""

from collections.abc import Iterator

import pytest

from torchrig._pytest.compat import plugins, private
from torchrig._pytest.messages import Remark


def finish_in_fork(session: pytest.Session, memory: plugins.Memory) -> int:
    """Call the installed plugins that have something to hand over. Return the status they set."""
    config, before = session.config, session.exitstatus
    if not (hooked := list(plugins.implementations(config, "pytest_sessionfinish"))):
        return 0
    changed = {plugin.module for plugin in memory.changed()}
    listening = {each.module for each, _ in plugins.implementations(config, "pytest_testnodedown")}
    wanted = [p.value for p, _ in hooked if not p.is_projects and p.module in changed | listening]
    try:
        plugins.call(config, "pytest_sessionfinish", wanted, session=session, exitstatus=before)
    except pytest.exit.Exception as stop:
        return stop.returncode or 0
    return int(session.exitstatus) if session.exitstatus != before else 0


def stats_to_keep(config: pytest.Config) -> dict[str, list[pytest.TestReport]] | None:
    """Return the reporter's results, if a hook here may read them. It has no hooks of its own."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    hooks = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
    is_read = any(any(plugins.implementations(config, hook)) for hook in hooks)
    return reporter.stats if reporter is not None and is_read else None


def summarise(session: pytest.Session, memory: plugins.Memory) -> Iterator[Remark]:
    """Have the project write its summary here, if it is of what the controller never hears."""
    config, before = session.config, session.exitstatus
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    hooked = [each for each, _ in plugins.implementations(config, "pytest_terminal_summary")]
    if reporter is None or not any(each.is_projects for each in hooked):
        return
    informed = [each for each, _ in plugins.implementations(config, "pytest_runtest_logreport")]
    arguments = {"terminalreporter": reporter, "exitstatus": before, "config": config}
    for plugin in memory.changed():
        if plugin.is_projects and plugin in hooked and plugin not in informed:
            name, trouble = f"pytest_terminal_summary in {plugin.label}", None
            with private.writing_aside(reporter._reporter) as text:
                try:
                    plugins.call(config, "pytest_terminal_summary", [plugin.value], **arguments)
                except (LookupError, ZeroDivisionError) as error:
                    trouble = Remark(f"warning: with one worker's results, {name} raised {error!r}")
            if session.exitstatus != before and session.exitstatus:
                trouble = Remark(f"{name} set the exit status to {session.exitstatus}", True)
            if written := text.getvalue().strip("\n"):
                yield Remark(written)
            if trouble is not None:
                yield trouble
