"""Pickling what crosses to and from a worker: functions, exceptions, and tensors of any size."""

import contextlib
import copyreg
import ctypes
import io
import pickle
import sys
import traceback
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import cloudpickle

Packed = list[Any]
"""A pickle, then the buffers that it refers to, which the channel sends without copying; or None,
then a number that needs no pickle of its own."""
_SEARCHED_BYTES = 1 << 16
_NAMED = (type, FunctionType)
_SCALARS = frozenset({type(None), bool, int, float})


def _storage_from(buffer: Any) -> Any:
    import torch

    # A copy, so that it is aligned, resizable and counted like any other.
    return torch.frombuffer(buffer, dtype=torch.uint8).clone().untyped_storage()


def _typed(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _reduce_untyped(storage: Any) -> Any:
    if storage.device.type != "cpu" or not storage.nbytes():
        return storage.__reduce__()
    view: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    view.owner = storage
    return _storage_from, (pickle.PickleBuffer(view),)


def _reduce_typed(typed: Any) -> Any:
    """torch's own way makes several copies, and parts views from the memory that they share."""
    storage = typed._untyped_storage
    if storage.device.type != "cpu" or not storage.nbytes():
        return typed.__reduce__()
    return _typed, (storage, typed.dtype)


def _with_gradient(rebuild: Any, args: Any, gradient: Any) -> Any:
    tensor = rebuild(*args)
    tensor.grad = gradient
    return tensor


def _with_typed_storage(rebuild: Any, args: Any) -> Any:
    """For the newer dtypes torch pickles an untyped storage, which only torch.load can rebuild."""
    if rebuild.__name__ == "_rebuild_from_type_v2":  # A subclass, or one with attributes.
        return (*args[:2], _with_typed_storage(args[0], args[2]), *args[3:])
    if rebuild.__name__ == "_rebuild_tensor_v3":
        return (_typed(args[0], sys.modules["torch"].uint8), *args[1:])
    return args


def _reduce_tensor(tensor: Any) -> Any:
    rebuild, args, *rest = tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    args = _with_typed_storage(rebuild, args)
    if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
        return _with_gradient, (rebuild, args, tensor.grad), *rest
    return rebuild, args, *rest


def _view(
    kind: Any, whole: Any, offset: int, shape: Any, dtype: Any, strides: Any, writeable: bool
) -> Any:
    view = kind(shape, dtype, whole.ravel("K"), offset, strides)
    view.flags.writeable &= writeable
    return view


class _Arrays:
    """Pickles tensors whole, and arrays that share memory as views of one."""

    def __init__(self, *args: Any, shared: Container[int], **options: Any) -> None:
        self.owners: list[Any] = []
        self._shared = shared
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        self._array = getattr(sys.modules.get("numpy"), "ndarray", None)
        usual = getattr(self, "dispatch_table", copyreg.dispatch_table)
        storage = sys.modules.get("torch.storage")
        if storage is not None:
            ours = {storage.TypedStorage: _reduce_typed, storage.UntypedStorage: _reduce_untyped}
            self.dispatch_table: Any = {**usual, **ours}
        super().__init__(*args, **options)

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), self._tensor) and type(value) not in copyreg.dispatch_table:
            return _reduce_tensor(value)
        if type(value) is self._array and value.size and not value.dtype.hasobject:
            self.owners.append(whole := value.base if type(value.base) is self._array else value)
            if whole is not value and id(whole) in self._shared and whole.flags.forc:
                offset = value.ctypes.data - whole.ctypes.data
                layout = value.shape, value.dtype, value.strides, value.flags.writeable
                return _view, (self._array, whole, offset, *layout)
        usual = getattr(super(), "reducer_override", None)
        return NotImplemented if usual is None else usual(value)


class _Pickler(_Arrays, pickle.Pickler):
    """Names functions and classes."""


class _CloudPickler(_Arrays, cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value those that it cannot name."""


def _dump(kind: Any, value: object, shared: Container[int] = ()) -> Packed:
    packed: Packed = [None]
    file = io.BytesIO()
    pickler = kind(file, pickle.HIGHEST_PROTOCOL, buffer_callback=packed.append, shared=shared)
    pickler.dump(value)
    # Only now is it known which arrays share. A lone slice should not bring all that it is of.
    if not shared and len(pickler.owners) > 1:
        uses = Counter(map(id, pickler.owners))
        shared = {owner for owner, count in uses.items() if count > 1}
        if shared:
            return _dump(kind, value, shared)
    data = file.getvalue()
    packed[0] = data if len(data) <= _SEARCHED_BYTES else pickle.PickleBuffer(data)
    return packed


def pack(value: object) -> Packed:
    """Use plain pickle, which is ten times quicker to start, where it means the same."""
    if type(value) in _SCALARS:
        return [None, value]
    if not cloudpickle.list_registry_pickle_by_value():
        try:
            packed = _dump(_Pickler, value)
            if type(packed[0]) is bytes and b"__main__" not in packed[0]:
                return packed
        except Exception:
            pass  # A lambda or a closure; if it is anything worse, cloudpickle will say.
    return _dump(_CloudPickler, value)


def pack_call(function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Packed:
    """Skip making a pickler for the commonest call: a named function, with numbers or nothing."""
    is_named = type(function) in _NAMED and not cloudpickle.list_registry_pickle_by_value()
    if is_named and not kwargs and _SCALARS.issuperset(map(type, args)):
        try:
            if b"__main__" not in (data := pickle.dumps((function, args, kwargs))):
                return [data]
        except Exception:
            pass
    return pack((function, args, kwargs))


def unpack(packed: Packed) -> Any:
    return packed[1] if packed[0] is None else pickle.loads(packed[0], buffers=packed[1:])


class RemoteTraceback(Exception):
    """The cause of an exception from a worker: its traceback there, and the call's output."""


@dataclass(frozen=True)
class Raised:
    """An exception in four forms, since many cannot be pickled or unpickled."""

    whole: Packed | None
    kind: Packed | None
    parts: Packed | None
    """Its arguments and attributes."""
    name: str
    text: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        forms: list[Any] = [None, None, None, type(error).__qualname__, ""]
        with contextlib.suppress(Exception):
            forms[4] = str(error)
        for position, value in enumerate((error, type(error), (error.args, vars(error)))):
            with contextlib.suppress(Exception):
                forms[position] = pack(value)
        frames = error.__traceback__ and error.__traceback__.tb_next
        forms.append("".join(traceback.format_exception(type(error), error, frames)))
        return cls(*forms)

    def rebuild(self) -> BaseException:
        with contextlib.suppress(Exception):
            error: BaseException = unpack(self.whole or [])
            if str(error) == self.text or " at 0x" in self.text:
                return error
        with contextlib.suppress(Exception):
            kind = unpack(self.kind or [])
            (args, attributes) = unpack(self.parts or [])
            bare: BaseException = kind.__new__(kind)  # Its constructor may want other arguments.
            bare.args = args
            vars(bare).update(attributes)
            if str(bare) == self.text or "grad_fn=" in self.text:  # No graph crosses.
                return bare
        with contextlib.suppress(Exception):
            kind = unpack(self.kind or [])
            named: BaseException = kind.__new__(kind)
            named.args = (self.text,)
            if self.text in str(named):
                return named
        return RuntimeError(f"{self.name}: {self.text}")
