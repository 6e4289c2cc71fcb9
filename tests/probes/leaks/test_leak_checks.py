"""`no_leaks` and `check_leaks`, in plain scripts."""

import pytest

SCRIPT = """
    import gc, sys, torchrig
    assert "torch" not in sys.modules and "pytest" not in sys.modules
    {prelude}
    import numpy, torch

    def message(action):
        try:
            action()
        except torchrig.LeakError as error:
            return str(error)

    def guarded(action):
        def run():
            with torchrig.no_leaks():
                action()
        return message(run)

    def main():
        model = torch.nn.Linear(50, 50)
        history, latest, pool = [], {{}}, [torch.ones(50) for _ in range(30)]

        def step():
            model.zero_grad()
            loss = model(torch.ones(4, 50)).square().sum()
            loss.backward()
            latest["loss"] = loss.detach()
            pool.append(pool.pop(0) + 1)
            return loss

        step()
        gc.disable()
        gc.set_threshold(123)
        for _ in range(2):
            assert guarded(step) is None, guarded(step)
        assert message(lambda: torchrig.check_leaks(step)) is None

        said = guarded(lambda: history.append(torch.ones(1)))
        assert said.startswith("the block kept 4 B on cpu"), said
        assert "script.py: history (in main) -> list[0] -> Tensor" in said, said
        assert "80 B" in guarded(lambda: history.append(torch.from_numpy(numpy.ones(10))))
        assert "autograd" in guarded(lambda: history.append(model.bias.exp().grad_fn))

        def offset():
            pool.pop()
            history.append(torch.ones(50))
        assert "200 B" in guarded(offset)

        gc.freeze()
        frozen = gc.get_freeze_count()
        said = message(lambda: torchrig.check_leaks(lambda: history.append(step().detach())))
        assert said.startswith("each call kept 4 B on cpu more"), said
        assert "allocated at script.py:" in said and "history (in" in said and "pool" not in said, said
        assert (gc.isenabled(), gc.get_threshold()[0]) == (False, 123)
        assert 0.99 * frozen < gc.get_freeze_count() <= frozen

        try:
            with torchrig.no_leaks():
                history.append(torch.ones(1))
                raise KeyError("the block's own error comes first")
        except KeyError:
            print("done")

    main()
"""


@pytest.mark.parametrize("prelude", ["", "import unproved_allocator"])
def test_in_a_script(project, prelude):
    run = project.python(SCRIPT.format(prelude=prelude))
    assert (run.status, run.output.splitlines()[-1:]) == (0, ["done"]), run.output


def test_inside_a_checked_worker(project):
    project.tests("""
        import torch, torchrig
        def test_it():
            kept = []
            with torchrig.no_leaks(): torch.ones(10)
            with pytest.raises(torchrig.LeakError, match="kept .in test_it"), torchrig.no_leaks():
                kept.append(torch.ones(10))
    """)
    project.rig("--leaks").assert_passed(1)


def test_a_chain_through_a_model_reads_as_its_attributes(project):
    run = project.python("""
        import torch, torchrig
        net = torch.nn.Sequential(torch.nn.Sequential(torch.nn.ReLU()))
        net[0][0].seen = []
        torchrig.check_leaks(lambda: net[0][0].seen.append(torch.ones(4)))
    """)
    assert "net -> Sequential.0.0 -> ReLU.seen -> list[" in run.output
