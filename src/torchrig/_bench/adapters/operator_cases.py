"""operator_benchmark's registrations as cases, under its own names."""

import contextlib
import copy
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchrig._bench.adapters.operator_source import Facts, facts_from_source
from torchrig._bench.api import Workload
from torchrig._bench.cases import Case, place
from torchrig._bench.plan import BadInputError, Selection
from torchrig._probes.devices import why_unavailable
from torchrig._records.bench import CaseInfo

_ACCELERATORS = ("cuda", "mps", "xpu")


@dataclass(frozen=True)
class Registration:
    """One call of `generate_pt_test` or its kin, for one operator."""

    configs: Iterable[Iterable[Mapping[str, Any]]]
    kind: type
    backward: bool
    op: Mapping[str, Any] | None
    file: str
    line: int

    def build(self, attributes: dict[str, Any], only_gradient: int = 0) -> Any:
        bench = self.kind()
        arguments = copy.deepcopy(attributes)
        bench._is_backward = self.backward
        bench._only_gradient = only_gradient
        if self.op is not None:
            bench.set_module_name(self.op["op_name"])
            arguments["op_func"] = self.op["op_func"]
        bench.init(**arguments)
        return bench

    def facts(self, attributes: dict[str, Any]) -> Facts:
        facts = facts_from_source(self.kind) or self._facts_by_running(attributes)
        usual = self.kind.__name__ if self.op is None else self.op["op_name"]
        return Facts(facts.name or usual, facts.auto_sets if self.backward else 0)

    def _facts_by_running(self, attributes: dict[str, Any]) -> Facts:
        """Try first on the meta device, where tensors have no memory."""
        torch = sys.modules["torch"]

        class OnMeta(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined,misc]
            """Sends tensors to the meta device even where another is named."""

            def __torch_function__(
                self, op: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                if kwargs and kwargs.get("device") is not None:
                    kwargs = kwargs | {"device": "meta"}
                return op(*args, **kwargs or {})

        for contexts in ((torch.device("meta"), OnMeta()), ()):
            with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
                for context in contexts:
                    stack.enter_context(context)
                bench = self.build(attributes)
                return Facts(bench.module_name(), bench._auto_set_calls)
        return Facts(None, 0)  # Its case will fail in the same way, and say why.


REGISTERED: list[Registration] = []


def _set_up(
    registration: Registration, attributes: dict[str, Any], only_gradient: int, jit: bool, mode: str
) -> Workload:
    torch = sys.modules["torch"]
    bench = registration.build(attributes, only_gradient)
    inputs = tuple(bench.inputs.values())
    traffic = bench.get_memory_traffic_bytes()
    if registration.backward:
        mean = bench.forward(*inputs).mean()
        if only_gradient and not mean.requires_grad:
            raise NotImplementedError(f"the output has no gradient for input {only_gradient}")
        return Workload(partial(mean.backward, retain_graph=True), bytes=traffic)
    if jit and not hasattr(torch.jit, "script"):
        raise NotImplementedError("this torch has no torch.jit.script")
    forward = torch.jit.script(bench).forward if jit else bench.forward
    return Workload(lambda: forward(*inputs), bytes=traffic)


def _is_wanted(info: CaseInfo, has_device: bool, selection: Selection) -> bool:
    return (
        selection.wants_id(info.id)
        and selection.test_name in (None, info.operator_case)
        and (not selection.operators or info.name in selection.operators)
        and (not selection.first_letters or info.name[:1].lower() in selection.first_letters)
        and (not selection.modes or info.mode in selection.modes)
        and not (selection.forward_only and info.mode == "backward")
        and (not has_device or selection.wants_device(info.device))
    )


def _configs(
    registration: Registration, selection: Selection
) -> Iterator[tuple[dict[str, Any], str]]:
    tags = selection.tags or ("short",)
    for config in registration.configs:
        attributes = {name: value for entry in config for name, value in entry.items()}
        if "tags" not in attributes:
            where = place(registration.file, registration.line)
            raise BadInputError(f"{where}: a config of {registration.kind.__name__} has no tags")
        tag = attributes.pop("tags")
        needs = [
            each for each in attributes.values() if isinstance(each, str) and each in _ACCELERATORS
        ]
        # As upstream, these vanish; but one that was asked for by name is skipped, with a reason.
        if any(each not in selection.devices and why_unavailable(each) for each in needs):
            continue
        if selection.test_name is not None or "all" in tags or tag in tags:
            yield attributes, tag


def expand(selection: Selection) -> Iterator[Case]:
    taken: Counter[str] = Counter()
    forward_names = set()
    for registration in REGISTERED:
        mode = "backward" if registration.backward else "forward"
        compilers = ["jit"] if selection.jit else selection.compilers or ["eager"]
        for attributes, tag in _configs(registration, selection):
            module, auto_sets = registration.facts(attributes)
            params = {name: str(value) for name, value in attributes.items()}
            parts = [text if name == "device" else name + text for name, text in params.items()]
            for only_gradient in range(auto_sets + 1):
                last = [f"bwd{only_gradient or 'all'}"] if auto_sets else []
                case_id = name = f"{module}_{'_'.join(parts + last)}".replace(" ", "")
                if not registration.backward:
                    forward_names.add(name)
                elif name in forward_names:
                    case_id += "_BACKWARD"
                taken[case_id] += 1
                for compiler in ["eager"] if registration.backward else compilers:
                    info = CaseInfo(
                        id=case_id if taken[case_id] == 1 else f"{case_id}#{taken[case_id]}",
                        name=str(module),
                        params=params,
                        tags=(str(tag),),
                        device=params.get("device", "cpu"),
                        mode=mode,
                        compiler=compiler,
                        location=place(registration.file, registration.line),
                        operator_case=name,
                    )
                    if _is_wanted(info, "device" in params, selection):
                        scripted = compiler == "jit"
                        set_up = partial(_set_up, registration, attributes, only_gradient, scripted)
                        yield Case(info, set_up, handles_mode=True)
