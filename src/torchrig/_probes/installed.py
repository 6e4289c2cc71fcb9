"""Telling the project's own files from those of Python and of installed packages."""

import os
import site
import sys
import sysconfig

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def _library_folders() -> list[str]:
    folders = [
        *map(sysconfig.get_path, ("purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *map(sysconfig.get_path, ("stdlib", "platstdlib")),
    ]
    if sys.platform != "win32":
        return folders
    # There `site` lists the prefix too, which may hold a project, and `Lib` may be spelled `lib`.
    own = [os.path.join(sys.base_prefix, name) for name in ("DLLs", "lib")]
    return [each for each in (*folders, *own) if each not in site.PREFIXES]


_LIBRARIES = tuple(os.path.join(folder, "") for folder in dict.fromkeys(_library_folders()))


def is_installed(path: str | os.PathLike[str]) -> bool:
    """It may be in any environment. An editable install's files count as the project's."""
    folder = os.path.join(path, "")
    return folder.startswith(_LIBRARIES) or not _PACKAGE_FOLDERS.isdisjoint(folder.split(os.sep))


def file_of(module: object) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")  # Not getattr: some load lazily.
    return file if isinstance(file, str) else None


def short_path(path: str) -> str:
    """Give it from the folder that it was installed in, or else from the working folder."""
    for folder in (*_LIBRARIES, os.path.join(os.getcwd(), "")):
        if path.startswith(folder):
            return path.removeprefix(folder)
    return path


def loaded_files() -> set[str]:
    return set(filter(None, map(file_of, list(sys.modules.values()))))


def project_folders() -> set[str]:
    """Return where the project's own code has been found, or is looked for."""
    own = (each for name, each in list(sys.modules.items()) if not name.startswith("torchrig"))
    files = {file for file in map(file_of, own) if file and not is_installed(file)}
    places = map(os.path.realpath, {*map(os.path.dirname, files), *map(str, sys.path)})
    return {each for each in places if not is_installed(each)}
