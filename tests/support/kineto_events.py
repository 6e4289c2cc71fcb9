"""Events made up in the shape of kineto's, since the stand-in has no CUPTI."""

from types import SimpleNamespace

import torch

from torchrig._probes.profiling.profiler import Call


def call(start, end, name, number, device="CPU"):
    facts = {
        "device_type": getattr(torch.autograd.DeviceType, device),
        "start_thread_id": 1,
        "correlation_id": number,
        "is_user_annotation": False,
        "shapes": [],
        "dtypes": [],
    }
    event = SimpleNamespace(**{key: lambda v=value: v for key, value in facts.items()})
    return Call(start, end, name, event)


def stretch(calls, ended):
    return SimpleNamespace(calls=list(calls), ended=ended, waited_for_cuda=True)
