"""`--reseed`: giving each seed that the suite sets another value, by the run's seed.

It works below the functions that users call, which torch.compile and Numba know by identity.
"""

import _random
import operator
import sys
from collections.abc import Callable
from typing import Any

from torchrig import _patches
from torchrig._probes.hash_seeds import derive
from torchrig._probes.imports import after_import
from torchrig._probes.installed import is_installed
from torchrig._probes.profiling.compilers import hide_from_dynamo
from torchrig._probes.seeds import Seeds

_KEYS = 1 << 31
"""Below this, a seed that a library accepts stays one that it accepts."""


class Reseeding:
    """Equal seeds stay equal and unequal ones unequal, in every generator and on every rank."""

    def __init__(self, seeds: Seeds) -> None:
        self._seeds = seeds
        self._as_given: dict[int, int] = {}
        """For torch, which tells a generator's seed."""
        self.on_numpy_generator: Callable[[], object] = bool
        """The project's code has seeded one of its own."""
        _patches.RANDOM.force(_random.Random, seed=self._varying(_random.Random.seed))
        after_import("torch", self._reseed_torch)
        after_import("numpy.random", self._reseed_numpy)

    def _varied(self, seed: Any) -> Any:
        try:
            return operator.index(seed) ^ derive(self._seeds.seed, "reseed") % _KEYS
        except TypeError:  # None, or a sequence.
            return seed

    def _varying(self, method: Any) -> Any:
        def seed(generator: Any, given: object = None) -> Any:
            __tracebackhide__ = True
            return method(generator, self._varied(given))

        hide_from_dynamo(seed, with_callees=True)
        return seed

    def _reseed_torch(self) -> None:
        kind = sys.modules["torch"].Generator
        plain = {name: getattr(kind, name) for name in ("manual_seed", "seed", "initial_seed")}

        def manual_seed(generator: Any, seed: Any) -> Any:
            __tracebackhide__ = True
            result = plain["manual_seed"](generator, self._varied(seed))
            self._as_given[plain["initial_seed"](generator)] = int(seed) % (1 << 64)
            return result

        def seed(generator: Any) -> Any:
            drawn = plain["seed"](generator)
            manual_seed(generator, drawn)
            return drawn

        def initial_seed(generator: Any) -> Any:
            varied = plain["initial_seed"](generator)
            return self._as_given.get(varied, varied)

        for each in (manual_seed, seed, initial_seed):
            hide_from_dynamo(each, with_callees=True)
        _patches.GENERATOR.force(
            kind, manual_seed=manual_seed, seed=seed, initial_seed=initial_seed
        )

    def _reseed_numpy(self) -> None:
        module = sys.modules["numpy.random"]
        legacy = self._varying(module.MT19937._legacy_seeding)
        _patches.LEGACY_SEEDING.force(module.MT19937, _legacy_seeding=legacy)
        words_of = module.bit_generator._int_to_uint32_array

        def varied_words_of(seed: int) -> Any:
            caller = sys._getframe(1)
            is_ours = str(caller.f_globals.get("__name__")).startswith("torchrig.")
            if not (is_ours or is_installed(caller.f_code.co_filename)):
                self.on_numpy_generator()
            return words_of(self._varied(seed))

        _patches.SEED_SEQUENCE.put(module.bit_generator, _int_to_uint32_array=varied_words_of)
