"""`torchrig trace` on runs that are long, launched as ranks, or ended from outside."""

import signal

import pytest

TRAINING = """
    import sys, torch
    model = torch.nn.Sequential(torch.nn.Linear(100, 100, bias=False))
    optimizer, kept = torch.optim.Adam(model.parameters()), []
    for step in range(int(sys.argv[1])):
        model(torch.ones(8, 100)).sum().backward()
        kept.append(torch.ones(250))
        optimizer.step()
        optimizer.zero_grad()
"""


def trace(project, *words):
    return project.run("torchrig", "trace", *words)


def test_some_steps_of_a_module_with_all_that_was_alive(project):
    project.write("package/train.py", TRAINING)
    sizes = []
    for steps in ("20", "200"):
        run = trace(project, "--steps", "10:13", "-m", "package.train", steps)
        assert run.status == 0, run.output
        sizes.append((project.path / "trace.json").read_text().count('"ph"'))
    assert sizes[0] == sizes[1]
    for shown in (run, project.run("torchrig", "show", "trace.json")):
        words = " ".join(shown.output.split())
        assert (
            "grew by 1 kB a step over the 2 steps after the first: 1 kB from package/train.py"
            in words
        )
        assert "40 kB 1 parameter 0" in words
        assert "80 kB 3 optimizer" in words
        assert "from before" not in words
    assert "Never freed" not in run.output


def test_a_script_that_ends_among_the_steps_says_how_many_there_are(project):
    project.write("train.py", TRAINING)
    run = trace(project, "--steps=6:12", "train.py", "8")
    assert (run.status, "the trace has 2 of the 6 asked for" in run.output) == (0, True)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--steps=10:13", "train.py", "4"], "the script took only 4 steps"),
        (["--steps=3:3", "train.py"], "is no range of steps"),
        (["-m", "absent.train"], "there is no module 'absent.train'"),
        (["absent.py"], "no such script"),
    ],
)
def test_what_cannot_be_traced(project, words, said):
    project.write("train.py", TRAINING)
    run = trace(project, *words)
    assert (bool(run.status), said in run.output) == (True, True), run.output
    assert not (project.path / "trace.json").exists()


@pytest.mark.parametrize(
    ("given", "made"), [("a.json", "a.rank2.json"), ("a.json.gz", "a.rank2.json.gz")]
)
def test_each_rank_has_its_own_file(project, given, made):
    project.write("train.py", TRAINING)
    project.env |= {"RANK": "2", "WORLD_SIZE": "3"}
    assert trace(project, "-o", given, "train.py", "1").status == 0
    assert [each.name for each in project.path.glob("a.*")] == [made]


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        (
            "signal.raise_signal(signal.SIGTERM)",
            -signal.SIGTERM,
            "SIGTERM ended the run in end.py:3",
        ),
        ("torch.empty(1 << 50)", 1, "An allocation of 4.5 PB failed in end.py:3"),
    ],
)
def test_a_run_that_is_cut_short_has_its_trace(project, ending, status, said):
    project.write("end.py", f"import signal, torch\nkept = torch.ones(100)\n{ending}")
    run = trace(project, "end.py")
    assert (run.status, "Peak on cpu" in run.output) == (status, True), run.output
    assert said in project.run("torchrig", "show", "trace.json").output


def test_compiled_code_is_put_down_to_the_line_that_calls_it(project):
    cache = project.scratch / "kernels"
    project.write(cache / "generated.py", "import torch\ndef call(): return torch.ones(1000)")
    project.write("train.py", "import generated\nkept = generated.call()")
    project.env |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "PYTHONPATH": str(cache)}
    run = trace(project, "train.py")
    assert ("train.py:2" in run.output, "generated.py" in run.output) == (True, False)
