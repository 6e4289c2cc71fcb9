"""A `git` for Wine, where Git for Windows is not to be had: it relays to the host's own.

Wine can start a program of the host's, but can neither wait for it nor give it pipes. So the
command goes in a script, and its streams and its status come back in files.
"""

import _winapi
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_WINDOWS_PATH = re.compile(r"(?<![A-Za-z])([A-Za-z]):([\\/].*)")
_READ_INPUT = {"--stdin", "--index-info", "--batch"}


def _for_the_host(word):
    def translated(path):
        return f"{os.environ['WINEPREFIX']}/dosdevices/{path[1].lower()}:{path[2]}".replace(
            "\\", "/"
        )

    return _WINDOWS_PATH.sub(translated, str(word)).replace("=nul", "=/dev/null")


def _with_windows_paths(lines):
    """Spell whole paths as Git for Windows does."""
    prefix = re.escape(os.environ["WINEPREFIX"].encode())
    on_c = re.sub(rb"(?m)^%b/(drive_c|dosdevices/c:)" % prefix, b"C:", lines)
    return re.sub(rb"(?m)^/", b"Z:/", on_c)


def _start_on_the_host(script):
    """Popen would raise, since Wine returns no handles for it."""
    command = subprocess.list2cmdline([r"Z:\bin\sh", _for_the_host(script)])
    _winapi.CreateProcess(
        None, command, None, None, False, 0, None, "Z:\\", subprocess.STARTUPINFO()
    )


def main():
    words = sys.argv[1:]
    settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("GIT_")]
    command = shlex.join(map(_for_the_host, ["env", *settings, "git", *words]))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "in").write_bytes(sys.stdin.buffer.read() if _READ_INPUT & {*words} else b"")
        here, there = (shlex.quote(_for_the_host(each)) for each in (Path.cwd(), folder))
        (folder / "script").write_bytes(
            f"cd {here} && {command} <{there}/in >{there}/out 2>{there}/err\n"
            f"echo $? >{there}/unfinished && mv {there}/unfinished {there}/status\n".encode()
        )
        _start_on_the_host(folder / "script")
        while not (folder / "status").exists():
            time.sleep(0.005)
        output = (folder / "out").read_bytes()
        sys.stdout.buffer.write(_with_windows_paths(output) if "rev-parse" in words else output)
        sys.stderr.buffer.write((folder / "err").read_bytes())
        return int((folder / "status").read_text())
