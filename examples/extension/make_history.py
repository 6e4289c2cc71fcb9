"""Copy this project to a new repository, whose branch has 32 commits since main.

Four of them touch the kernel. One of those slows it down, and a later one breaks it.

    python make_history.py FOLDER
"""

import shutil
import subprocess
import sys
from pathlib import Path

KERNEL_COMMITS = {
    5: (
        "Refuse what is no matrix",
        "  const int64_t rows",
        '  TORCH_CHECK(input.dim() == 2, "not a matrix");\n  const int64_t rows',
    ),
    12: (
        "Index the tensor itself",
        "values[row * columns + column]",
        "matrix[row][column].item<float>()",
    ),
    21: ("Reword an error", "not a matrix", "rowsum takes a matrix"),
    27: (
        "Skip the copy of the input",
        "input.contiguous()",
        "input.as_strided(input.sizes(), {input.size(1), 1})",
    ),
}


def commit(folder, title):
    git = ["git", "-c", "user.name=example", "-c", "user.email=example@example.com"]
    subprocess.run([*git, "add", "--all"], cwd=folder, check=True)
    subprocess.run([*git, "commit", "--quiet", "--message", title], cwd=folder, check=True)


def main(folder):
    left_out = shutil.ignore_patterns("make_history.py", "__pycache__", "build", "*.so")
    shutil.copytree(Path(__file__).parent, folder, ignore=left_out)
    (folder / ".gitignore").write_text("build\n*.so\n__pycache__\n.pytest_cache\n")
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main"], cwd=folder, check=True)
    commit(folder, "Add rowsum")
    subprocess.run(["git", "switch", "--quiet", "--create", "work"], cwd=folder, check=True)
    kernel = folder / "csrc/rowsum.cpp"
    for number in range(1, 33):
        if number in KERNEL_COMMITS:
            title, old, new = KERNEL_COMMITS[number]
            kernel.write_text(kernel.read_text().replace(old, new))
        else:
            title = f"Raise the version to 0.{number}"
            with (folder / "rowsum/__init__.py").open("a") as module:
                module.write(f'\n__version__ = "0.{number}"\n')
        commit(folder, title)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
