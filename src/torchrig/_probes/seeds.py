"""Seeds that make a test repeatable, and that give way to the suite's own.

Each test, imported file and shared fixture draws from a stream that depends only on the run's
seed and its own name. A generator that the suite seeds is left to run on instead.

Seeding is seen from marks in each generator's state. Wrapping the seed functions would be
simpler, but torch.compile and Numba recognise those by identity.
"""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torchrig import _patches
from torchrig._probes import devices
from torchrig._probes.hash_seeds import derive
from torchrig._probes.imports import after_import, around_imports
from torchrig._records.status import Draws


class DrawWatcher(Protocol):
    """Notices draws from the generators, and must be told of the run's own seeding."""

    def seeding(self, *, restores: bool = False) -> contextlib.AbstractContextManager[None]: ...

    def take(self) -> Draws: ...


class _Python:
    """The generator of `random`. `reseeded` says whether anyone has seeded it since the mark."""

    def __init__(self) -> None:
        self.seed = random.seed
        self.save = random.getstate
        self.restore = random.setstate

    def seed_and_mark(self, seed: int) -> None:
        self.seed(seed)
        random.gauss(0, 1)  # It caches a second value, which seeding discards.
        self._mark = self.save()[-1]

    def reseeded(self) -> bool:
        return bool(self.save()[-1] != self._mark)


class _NumPy:
    """NumPy's global generator."""

    def __init__(self) -> None:
        self._module = sys.modules["numpy.random"]
        self.seed = self._module.seed

    def seed_and_mark(self, seed: int) -> None:
        self._module.set_bit_generator(self._module.MT19937(seed))

    def reseeded(self) -> bool:
        return self._module.get_bit_generator()._seed_seq is None  # numpy.random.seed drops it.

    def save(self) -> Any:
        return self._module.get_bit_generator(), self._module.get_state(legacy=False)

    def restore(self, state: Any) -> None:
        self._module.set_bit_generator(state[0])
        self._module.set_state(state[1])


class _Torch:
    """torch's generators, on the CPU and on the devices."""

    def __init__(self) -> None:
        self._generator = sys.modules["torch"].default_generator

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)
        devices.seed(seed)

    def seed_and_mark(self, seed: int) -> None:
        self.seed(seed)
        self._mark = seed

    def reseeded(self) -> bool:
        return bool(self._generator.initial_seed() != self._mark)

    def save(self) -> Any:
        return self._generator.get_state()

    def restore(self, state: Any) -> None:
        self._generator.set_state(state)
        devices.seed(self._generator.initial_seed())


class _Hypothesis:
    """The generator from which Hypothesis takes the seed of a test that has none of its own."""

    def __init__(self) -> None:
        core = sys.modules["hypothesis.core"]
        self._generator = random.Random(0)
        owner = getattr(core, "threadlocal", core)
        _patches.HYPOTHESIS_SEEDS.put(owner, _hypothesis_global_random=self._generator)
        self.seed = self._generator.seed

    def read(self) -> int:
        return hash(self._generator.getstate())


_Generator = _Python | _NumPy | _Torch
_States = dict[_Generator, Any]
_UNWATCHED = contextlib.nullcontext()


class Seeds:
    """The streams of one process. Make it before the first conftest is imported."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.watch: DrawWatcher | None = None
        self._seeding: Callable[..., Any] = lambda **_: _UNWATCHED
        self._drawn_at_import: dict[str | None, Draws] = {}
        """Under None, what was drawn for every file."""
        self._drawn_by_fixture: dict[object, Draws] = {}
        self._drawn_by_test = Draws.NOTHING
        self._current = derive(seed, "conftest")
        self._generators: list[_Generator] = []
        self._by_conftest: _States = {}
        self._by_file: dict[str, _States] = {}
        self._by_fixture: dict[object, list[_Generator]] = {}
        self._file: str | None = None
        self._between_imports = True
        self.rank = 0
        """Each has its own streams for tests and fixtures, as under torchrun."""
        kinds = {"random": _Python, "numpy.random": _NumPy, "torch": _Torch}
        for module, kind in kinds.items():
            after_import(module, partial(self._add, kind))
        self._hypothesis: _Hypothesis | None = None
        after_import("hypothesis.core", self._add_hypothesis)

    def _add_hypothesis(self) -> None:
        self._hypothesis = _Hypothesis()
        self._seed_hypothesis()

    def _seed_hypothesis(self) -> None:
        if self._hypothesis is not None:
            self._hypothesis.seed(self._current)
            self._of_hypothesis = self.watch and self._hypothesis.read()

    def _has_hypothesis_drawn(self) -> bool:
        return self._hypothesis is not None and self._hypothesis.read() != self._of_hypothesis

    def watch_draws(self, watch: DrawWatcher) -> None:
        self.watch = watch
        self._seeding = watch.seeding
        self._mark(self._generators, "conftest")

    def _add(self, kind: Any) -> None:
        generator = kind()
        with self._seeding():
            generator.seed_and_mark(self._current)
        self._generators.append(generator)

    def _mark(self, generators: list[_Generator], name: str) -> None:
        self._current = derive(self.seed, name)
        with self._seeding():
            for generator in generators:
                generator.seed_and_mark(self._current)

    def _note_import(self, file: str | None) -> None:
        if self.watch is not None:
            known = self._drawn_at_import.get(file, Draws.NOTHING)
            self._drawn_at_import[file] = max(known, self.watch.take())

    def drawn_at_import(self, file: str) -> Draws:
        return max(self._drawn_at_import.get(each, Draws.NOTHING) for each in (None, file))

    def drawn_by_test(self, uses: Callable[[Any], bool]) -> Draws:
        """Say what the test has drawn, with the shared fixtures that it `uses`."""
        if self.watch is None:
            return Draws.NOTHING
        self._drawn_by_test = max(self._drawn_by_test, self.watch.take())
        if self._has_hypothesis_drawn():
            self._drawn_by_test = Draws.VARYING
        return max(
            [self._drawn_by_test, *(d for f, d in self._drawn_by_fixture.items() if uses(f))]
        )

    def _suite_seeded(self) -> _States:
        return {
            generator: generator.save()
            for generator in self._generators
            if generator in self._by_conftest or generator.reseeded()
        }

    def _start_stream(self, name: str) -> None:
        self._mark([each for each in self._generators if each not in self._by_conftest], name)
        for generator, state in self._by_conftest.items():
            self._restore(generator, state)

    def _restore(self, generator: _Generator, state: Any) -> None:
        with self._seeding(restores=True):
            generator.restore(state)

    @contextlib.contextmanager
    def importing(self, file: str) -> Iterator[None]:
        """`file` is a relative path, so that it gives the same stream in every checkout."""
        if self._between_imports:  # What was seeded outside any test file is meant for all.
            self._by_conftest = self._suite_seeded()
        self._note_import(None)
        self._start_stream(file)
        try:
            with around_imports(Path(file).stem, partial(self._importing_helper, file)):
                yield
        finally:
            self._note_import(file)
            states = self._suite_seeded()
            if states:
                self._by_file[file] = states
            self._start_stream("conftest")

    def _importing_helper(self, file: str) -> Callable[[], None]:
        """A helper runs only once, so what it seeds must hold for the later files too."""
        seeded = self._suite_seeded()
        self._note_import(file)

        def finish() -> None:
            self._note_import(None)
            self._by_conftest |= {g: s for g, s in self._suite_seeded().items() if g not in seeded}

        return finish

    def finish_collection(self) -> None:
        self._between_imports = False
        self._note_import(None)

    def suite_seeds(self, file: str) -> bool:
        return file in self._by_file

    def _free(self) -> list[_Generator]:
        taken = {*self._by_file.get(self._file or "", ())}.union(*self._by_fixture.values())
        return [generator for generator in self._generators if generator not in taken]

    def of_rank(self, name: str) -> str:
        return f"{name} rank {self.rank}" if self.rank else name

    def start_test(self, test_id: str, file: str) -> None:
        if file != self._file:
            self._file = file
            held = set[_Generator]().union(*self._by_fixture.values())
            for generator, state in self._by_file.get(file, {}).items():
                if generator not in held:
                    self._restore(generator, state)
        self._current = derive(self.seed, self.of_rank(test_id))
        with self._seeding():
            for generator in self._free():
                generator.seed(self._current)
        self._seed_hypothesis()
        if self.watch is not None:
            self.watch.take()  # Such as the fork that made this worker.
            self._drawn_by_test = Draws.NOTHING

    @contextlib.contextmanager
    def setting_up(self, fixture: object, name: str) -> Iterator[None]:
        """Give a shared fixture the same values whichever test asks for it first."""
        test_seed = self._current
        free = self._free()
        states = {generator: generator.save() for generator in free}
        self.drawn_by_test(bool)
        self._mark(free, self.of_rank(name))
        try:
            yield
        finally:
            self._current = test_seed
            if self.watch is not None:
                self._drawn_by_fixture[fixture] = self.watch.take()
            seeded = self._by_fixture[fixture] = []
            for generator in self._free():
                if generator.reseeded():
                    seeded.append(generator)
                elif generator in states:
                    self._restore(generator, states[generator])
                else:
                    with self._seeding():
                        generator.seed(test_seed)

    def torn_down(self, fixture: object) -> None:
        self._by_fixture.pop(fixture, None)
