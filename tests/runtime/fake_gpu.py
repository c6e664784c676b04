"""A fake GPU. It computes on the CPU, but rejects mixed devices and records every transfer."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

FAKE_DEVICE = "cpu:0"  # torch treats this as the CPU, and ctxviolence as a GPU


class FakeGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.uploads = []
        self.downloads = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        on_device = any(map(is_on_device, tensors))
        if name == "__get__" and on_device and function.__self__ is torch.Tensor.device:
            return torch.device(FAKE_DEVICE)
        if name == "cpu" and on_device:
            self.downloads.append(args[0])
            return args[0].clone()
        if name in ("numpy", "__array__") and on_device:
            raise TypeError("a tensor on the device is not an array")
        has_host = any(tensor.dim() and not is_on_device(tensor) for tensor in tensors)
        if (
            on_device
            and has_host
            and not name.startswith(("__set__", "_has_compatible", "type_as"))
        ):
            raise RuntimeError(f"{name} mixes devices")
        result = function(*args, **kwargs or {})
        is_upload = any(isinstance(x, str | torch.device) and str(x) == FAKE_DEVICE for x in leaves)
        if is_upload and name == "to" and not on_device:
            self.uploads.append(result := result.clone())
        return tree_map(mark_on_device, result) if on_device or is_upload else result


def mark_on_device(value):
    if isinstance(value, torch.Tensor):
        value.untyped_storage().on_device = True
    return value


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "on_device")
