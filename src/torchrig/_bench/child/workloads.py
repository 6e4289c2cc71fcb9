"""From what a set-up returns to the one call that is timed."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torchrig import _patches
from torchrig._bench.api import Model, Workload
from torchrig._bench.cases import Case, Rounds
from torchrig._bench.plan import BadInputError
from torchrig._probes.tensors import tensors_in


@dataclass
class Gradients:
    """Those of a model's parameters, which a step clears before it returns."""

    are_wanted: bool = False
    by_name: dict[str, Any] = field(default_factory=dict)

    def keep(self, module: Any) -> None:
        self.are_wanted = False
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                self.by_name[name] = None if parameter.grad is None else parameter.grad.clone()

    def take(self) -> dict[str, Any]:
        taken = self.by_name
        self.by_name = {}
        return taken


@dataclass
class Prepared:
    """A variant, ready to be called."""

    call: Callable[[], Any]
    flops: float | None = None
    bytes: float | None = None
    leaves: list[Any] = field(default_factory=list)
    """In backward mode, the tensors whose gradients `call` returns."""
    output: Any = None
    """In backward mode, what is being differentiated."""
    rounds: Rounds | None = None
    gradients: "Gradients | None" = None
    """In train mode."""

    def round(self) -> AbstractContextManager[object]:
        """Every run of calls goes inside this."""
        return nullcontext() if self.rounds is None else self.rounds.around()


def _torch() -> Any:
    return importlib.import_module("torch")


def variants_of(case: Case, made: object) -> dict[str, Any]:
    """Name each thing to time; a lone one has no name."""
    variants = (
        {str(name): each for name, each in made.items()} if isinstance(made, dict) else {"": made}
    )
    for name, each in (variants or {"": made}).items():
        if not (callable(each) or isinstance(each, Workload | Model | Rounds)):
            what = "None" if each is None else f"a {type(each).__name__}"
            raise BadInputError(
                f"{case.info.location}: {case.info.name}() returned {what}"
                f"{f' for {name!r}' if name else ''}, and nothing callable to time; "
                "return a function such as `lambda: a @ b`"
            )
    return variants


def prepare(case: Case, made: Any, mode: str) -> Prepared:
    compiler = case.info.compiler

    def compiled(function: Any) -> Any:
        is_plain = compiler in ("eager", "jit")
        return function if is_plain else _torch().compile(function, backend=compiler)

    if isinstance(made, Rounds):
        return Prepared(made.call, rounds=made)
    if isinstance(made, Model):
        if mode not in ("eval", "train"):
            raise NotImplementedError(f"a Model's modes are eval and train, not {mode}")
        gradients = Gradients()
        step = _model_step(made, compiled(made.module), mode, gradients)
        return Prepared(step, gradients=gradients if mode == "train" else None)
    work = made if isinstance(made, Workload) else Workload(made)
    prepared = Prepared(compiled(work.fn), work.flops, work.bytes)
    if mode == "forward" or case.handles_mode:
        return prepared
    if mode != "backward":
        raise NotImplementedError(f"only a Model has the mode {mode}")
    if compiler != "eager":
        _patches.AOT_CONFIG.put(
            importlib.import_module("torch._functorch.config"), donated_buffer=False
        )
    prepared.output = prepared.call()
    refuse_unrun(prepared.output)
    outputs = [each for each in tensors_in(prepared.output) if each.grad_fn is not None]
    if not outputs:
        raise ValueError(
            "backward needs an output that requires grad; set requires_grad on an input"
        )
    nodes = _nodes(outputs)
    prepared.leaves = [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
    # Not backward(), which would also time adding to each leaf's .grad.
    seeds = [_torch().ones_like(each) for each in outputs]
    differentiate = partial(_torch().autograd.grad, retain_graph=True, allow_unused=True)
    prepared.call = partial(differentiate, outputs, prepared.leaves, seeds)
    if any("Checkpoint" in type(node).__name__ for node in nodes):
        prepared.call = partial(_through_checkpoints, outputs, prepared.leaves, seeds)
    return prepared


def _through_checkpoints(outputs: list[Any], leaves: list[Any], seeds: list[Any]) -> list[Any]:
    """A reentrant checkpoint refuses autograd.grad."""
    for leaf in leaves:
        leaf.grad = None
    _torch().autograd.backward(outputs, seeds, retain_graph=True)
    return [leaf.grad for leaf in leaves]


def refuse_unrun(result: object) -> None:
    """Making a coroutine or a generator takes no time, and runs none of its body."""
    if inspect.iscoroutine(result):
        result.close()
        kind = "a coroutine"
        remedy = "lambda: loop.run_until_complete(call())"
    elif inspect.isgenerator(result):
        kind = "a generator"
        remedy = "lambda: list(call())"
    elif inspect.isasyncgen(result):
        kind = "an asynchronous generator"
        remedy = "a function that runs it to its end"
    else:
        return
    raise BadInputError(f"the call returned {kind}, whose body never ran; time `{remedy}`")


def _nodes(outputs: list[Any]) -> list[Any]:
    nodes = dict.fromkeys(each.grad_fn for each in outputs)
    pending = list(nodes)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in nodes:
                nodes[node] = None
                pending.append(node)
    return list(nodes)


def _default_loss(output: Any) -> Any:
    own = getattr(output, "loss", None)
    if own is not None:
        return own
    return sum(each.float().mean() for each in tensors_in(output) if each.requires_grad)


def _model_step(model: Model, module: Any, mode: str, gradients: Gradients) -> Callable[[], Any]:
    torch = _torch()
    inputs = model.inputs
    if isinstance(inputs, Mapping):
        forward = partial(module, **inputs)
    else:
        forward = partial(module, *(inputs if isinstance(inputs, tuple | list) else [inputs]))
    model.module.train(mode == "train")
    if mode == "eval":
        return torch.no_grad()(lambda: forward())  # type: ignore[no-any-return]
    # A tiny rate, so that thousands of steps on one batch do not drift into NaNs.
    optimizer = (model.optimizer or partial(torch.optim.SGD, lr=1e-6))(model.module.parameters())
    loss_of = model.loss or _default_loss

    def step() -> Any:
        loss = loss_of(forward())
        loss.backward()
        if gradients.are_wanted:
            gradients.keep(model.module)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
