import torchrig


def test_the_public_names_are_these_and_all_load():
    assert set(torchrig.__all__) == {
        *("Worker", "isolated", "WorkerError", "WorkerCrashed", "WorkerTimeout"),
        *("WorkerOutOfMemory", "LeakError", "no_leaks", "check_leaks"),
        *("benchmark", "grid", "Workload", "Model"),
        *("count", "Counter", "trace", "Backend"),
    }
    assert all(callable(getattr(torchrig, name)) for name in torchrig.__all__)
