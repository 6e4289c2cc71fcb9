"""Every name of Python's, torch's, pytest's or a plugin's that torchrig replaces, and why.

No other file sets an attribute of foreign code. `tests/test_patches.py` holds them to that, and
fails when a name below has moved.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any


class Patch:
    """Some attributes of the foreign modules or classes in `owner`, or of their instances."""

    def __init__(self, owner: str, *names: str) -> None:
        self.owner = owner
        self.names = names

    def put(self, on: object, /, **values: object) -> None:
        assert values.keys() <= {*self.names}, f"{self.owner} lists no {list(values)}"
        for name, value in values.items():
            setattr(on, name, value)

    def force(self, on: type, /, **values: object) -> None:
        """Put methods on a type that is written in C, and refuses new attributes."""
        import ctypes

        assert values.keys() <= {*self.names}, f"{self.owner} lists no {list(values)}"
        gc.get_referents(vars(on))[0].update(values)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(on))

    @contextlib.contextmanager
    def during(self, on: Any, /, **values: object) -> Iterator[None]:
        own = {name: vars(on)[name] for name in values if name in vars(on)}
        self.put(on, **values)
        try:
            yield
        finally:
            self.put(on, **own)
            for name in values.keys() - own.keys():
                delattr(on, name)


ENVIRON = Patch("os:environ", "__class__")
"""A subclass notices the suite read its worker's id at collection, which forks would share."""
FINALIZERS = Patch("weakref:finalize", "_registered_with_atexit")
"""A fork drops its parent's exit handlers, so weakref must register its own again."""
FINALIZER = Patch("weakref:finalize._Info", "atexit")
"""An exiting fork must not run its parent's finalizers, which remove temporary folders."""
STAT = Patch("os", "stat", "access", "readlink")
"""No audit event tells of a path that is looked for and not found."""
PATH_TESTS = Patch("os.path", "exists", "lexists", "isdir", "isfile", "islink")
"""On Windows these are written in C, and do not call `os.stat`."""
OLD_PATHLIB = Patch("pathlib:Path", "stat")
"""Before Python 3.11, pathlib keeps the `os.stat` that it found as it was imported."""
VARIABLES = Patch("os:_Environ", "__getitem__", "__iter__")
"""No audit event tells of a variable that is read."""
FOLDER = Patch("os", "getcwd")
"""An import that is held for later runs must not depend on its folder unnoticed."""
FIRST_FOLDER = Patch("multiprocessing.process", "ORIGINAL_DIR")
"""It would be the folder of the run that a warm server learnt from."""
TEMPORARY_FOLDER = Patch("tempfile", "tempdir")
"""A warm run has its caller's, and not the one that its server chose."""
AT_EXIT = Patch("atexit", "register")
"""A held import's exit handlers are for the runs that come to that import, and for no other."""
IMPORT = Patch("builtins", "__import__")
"""Nothing else tells of the import of a module that is loaded already."""
IMPORTER = Patch("importlib._bootstrap", "_find_spec", "_gcd_import", "_load_unlocked")
"""A finder would not stay first among them, and cannot tell when a module's code has ended."""
CUDA_START = Patch("torch._C", "_cuda_init", "_cuda_getDeviceCount")
"""A warm server must never get as far as these, which only a CUDA build has."""
IMPORT_BY_NAME = Patch("importlib._bootstrap", "_sanity_check")
"""Each `import_module` calls this first. A wrapper round the import would take its warnings."""
FIND_SPEC = Patch("importlib.util", "find_spec")
"""A module that is looked for may come to exist."""
SOURCE_LINES = Patch("linecache", "getlines")
"""Source text may come from this cache, with no file opened."""
SPAWN = Patch("multiprocessing.util", "spawnv_passfds")
"""It starts Python with no audit event, and perhaps without the variables that follow it."""
EXIT = Patch("os", "_exit")
"""A test's fork ends this way, and must first say what its native threads have run."""
POPEN = Patch("subprocess:Popen", "__init__")
"""A child that is given variables of its own must still run the version that started it."""
THREAD = Patch("threading:Thread", "start", "run")
"""A dispatch mode holds on one thread, as the profiler does, so new threads must be heard of."""

INDUCTOR_GRAPH = Patch("torch._inductor.output_code:CompiledFxGraph", "__init__", "__call__")
"""Inductor has no count of the graphs that it makes and runs."""
SCRIPT = Patch("torch._C:ScriptFunction torch._C:ScriptMethod", "__call__")
"""NNC's kernels show only in a script's execution plan, which is read around each call."""
MODULE = Patch("torch.nn:Module", "_compiled_call_impl")
"""Forward hooks turn off fast paths and cause recompiles. Dynamo does not guard on this name."""
OPERATOR = Patch("torch._ops:OpOverload", "__call__")
"""Newer torches dispatch custom operators in Python, where the profiler does not see them."""
PROFILER = Patch("torch.autograd.profiler", "_prepare_profiler", "_enable_profiler")
"""Profilers do not nest, so ours must stop before the user's starts."""
PROFILE = Patch("torch.autograd.profiler:profile", "_prepare_trace", "use_device")
"""Ours would crash one that is warming up. With a device named, its exit would start CUDA."""
LABEL = Patch("torch.autograd.profiler:record_function", "run_callbacks_on_exit")
"""A label that torchrig has ended, to stop the profiler safely, must not end again."""
AOT_CONFIG = Patch("torch._functorch.config", "donated_buffer")
"""A compiled backward would reuse its inputs' memory, and so could be timed only once."""
CUDA_GRAPH = Patch("torch.cuda:CUDAGraph", "__new__")
"""A graph may write to the workspaces that a leak check frees, and a look at NCCL breaks it."""
CAPTURE_OF_A_GRAPH = Patch("torch.cuda:CUDAGraph", "capture_begin", "capture_end")
"""`--sanitize` switches torch's cache of device memory off, and a capture needs it."""
MEMORY_POOL = Patch("torch._C", "_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool")
"""So does a pool, such as Inductor's for its graphs. `torch.cuda.memory` has these names too."""
INDUCTOR = Patch("torch._inductor.config:", "compile_threads")
"""Each lane would start a compiling process for every core of the machine."""
TENSOR_TEXT = Patch("torch._tensor_str:", "_str")
"""The report of a rank's failure would wait for its device, and so for the other ranks."""
OPTIMIZER = Patch("torch.optim:Optimizer", "profile_hook_step")
"""`trace --steps` begins and ends outside a step's span, and torch's hooks run inside that."""
RENDEZVOUS = Patch("torch.distributed.rendezvous:", "_create_c10d_store")
"""The store of `env://` would listen on every interface, and keep stale keys between groups."""
GENERATOR = Patch("torch._C:Generator", "manual_seed", "seed", "set_state", "initial_seed")
"""Seeding or restoring a generator would wipe out the sign that a test has drawn from it."""
RANDOM = Patch("_random:Random", "seed", "setstate")
"""The same, below the functions of `random`, which torch.compile and Numba know by identity."""
LEGACY_SEEDING = Patch("numpy.random:MT19937", "_legacy_seeding")
"""`--reseed` varies the seed here, for `numpy.random.seed` and `RandomState` alike."""
SEED_SEQUENCE = Patch("numpy.random.bit_generator", "_int_to_uint32_array")
"""And here for `default_rng` and every other generator of NumPy's."""
URANDOM = Patch("os", "urandom")
"""A test that takes numbers from the system differs from run to run."""
SYSTEM_RANDOM = Patch("random", "_urandom")
"""The same, under the name that `SystemRandom` calls."""
ENTROPY = Patch("numpy.random.bit_generator", "randbits")
"""A NumPy generator that is given no seed differs from run to run."""
TENSOR_PAIR = Patch("torch.testing._comparison:TensorLikePair", "_compare_regular_values_close")
"""Only here are both tensors of `assert_close` known, with the tolerances in force."""
NUMBER_PAIR = Patch("torch.testing._comparison:NumberPair", "compare")
"""The same, for its numbers."""
ISCLOSE = Patch("numpy._core.numeric", "isclose", "less_equal")
"""`allclose`, `assert_allclose` and `isclose` call these. Their own must keep their identity."""
ARRAY_COMPARISON = Patch("numpy.testing._private.utils", "assert_array_compare")
"""Only here is it seen that `assert_allclose` was given nothing but NaNs."""
C10_FLAG = Patch("ctypes:c_int", "value")
"""Two flags inside c10 make it count CPU bytes, quietly. `allocator.py` proves them before use."""

APPROX = Patch("builtins:object", "__eq__")
"""Of the class that `pytest.approx` makes for a number, which moves between modules."""
CAPTURE = Patch("_pytest.capture:FDCapture", "snap")
"""pytest would read a flood of output whole. This keeps its two ends."""
TEMP_PATHS = Patch(
    "_pytest.tmpdir:TempPathFactory", "_given_basetemp", "_basetemp", "_retention_policy", "mktemp"
)
"""Each process empties its base folder on first use. So a fork needs its own, and ranks share."""
SETUP_STATE = Patch("_pytest.runner:SetupState", "teardown_exact")
"""Shared fixtures must outlast a retry or a leak check, while hooks still see the next test."""
TEST_FUNCTION = Patch("_pytest.python:PyobjMixin", "_obj")
"""Before pytest 8.2 this bound method holds the test's instance, which would look like a leak."""
REPORTER = Patch("_pytest.terminal:TerminalReporter", "_tw", "_numcollected")
"""The collector lists the tests, and the controller announces a count that it did not make."""
WRITER = Patch("_pytest._io:TerminalWriter", "flush", "write")
"""A flush for each quick test costs much. A line that a hook writes must not be shown twice."""
CLEANUPS = Patch("_pytest.config:Config", "add_cleanup")
"""A plugin's cleanup must run in each worker, and pytest does not keep whose each one is."""
OPTIONAL_HOOK = Patch("pluggy:HookImpl", "optionalhook")
"""A conftest's hooks for pytest-benchmark would be refused when torchrig stands in for it."""
RERUNFAILURES = Patch("pytest_rerunfailures", "works_with_current_xdist")
"""In a worker it logs failed attempts only if it finds xdist, whose job torchrig does."""
RERUN_COUNTS = Patch("pytest_rerunfailures", "failures_db")
"""It keeps a socket on pytest's configuration, and forks must not talk through one socket."""
HYPOTHESIS = Patch("hypothesis.core", "_hypothesis_internal_use_settings")
"""A repeat of a test method gets a new instance, which one of its health checks refuses."""
HYPOTHESIS_SEEDS = Patch("hypothesis.core", "_hypothesis_global_random")
"""Its public ways to fix the examples would also switch off its database of past failures."""
PARAMETRIZE = Patch("_pytest.python:Metafunc", "parametrize")
"""A set of dtypes has another order in each process, so its ids would name other values."""
COVERAGE = Patch("coverage:Coverage", "_warn_no_data", "_warn_unimported_source")
"""The controller runs none of the measured code, and must not warn that it has not."""
