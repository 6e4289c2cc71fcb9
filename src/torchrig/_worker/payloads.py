"""Pickling what crosses to and from a worker: functions, exceptions, and tensors of any size."""

import contextlib
import copyreg
import ctypes
import io
import pickle
import sys
import traceback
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


def _dump(kind: Any, usual: Any, value: object) -> Packed:
    packed: Packed = [None]
    file = io.BytesIO()
    pickler = kind.__new__(kind)
    if (storage := sys.modules.get("torch.storage")) is not None:
        ours = {storage.TypedStorage: _reduce_typed, storage.UntypedStorage: _reduce_untyped}
        pickler.dispatch_table = {**usual, **ours}
    pickler.__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback=packed.append)
    pickler.dump(value)
    data = file.getvalue()
    packed[0] = data if len(data) <= _SEARCHED_BYTES else pickle.PickleBuffer(data)
    return packed


def pack(value: object) -> Packed:
    """Use plain pickle, which is ten times quicker to start, where it means the same."""
    if type(value) in _SCALARS:
        return [None, value]
    if not cloudpickle.list_registry_pickle_by_value():
        try:
            packed = _dump(pickle.Pickler, copyreg.dispatch_table, value)
            if type(packed[0]) is bytes and b"__main__" not in packed[0]:
                return packed
        except Exception:
            pass  # A lambda or a closure; if it is anything worse, cloudpickle will say.
    return _dump(cloudpickle.Pickler, cloudpickle.Pickler.dispatch_table, value)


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
    """An exception in three forms, since many cannot be pickled or unpickled."""

    whole: Packed | None
    kind: Packed | None
    name: str
    text: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        forms: list[Any] = [None, None, type(error).__qualname__, ""]
        with contextlib.suppress(Exception):
            forms[3] = str(error)
        for position, value in enumerate((error, type(error))):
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
            bare: BaseException = kind.__new__(kind)  # Its constructor may want other arguments.
            bare.args = (self.text,)
            if self.text in str(bare):
                return bare
        return RuntimeError(f"{self.name}: {self.text}")
