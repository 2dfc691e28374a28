"""Tensors on the stand-in. torch's CPU kernels compute them, when the stream gets there."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support.stand_in.driver import ORDINAL

aten = torch.ops.aten
PLACE = torch.device("cuda", ORDINAL)


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class DeviceTensor(torch.Tensor):
    """To torch's C++ it is on the CPU, and has no storage. `runtime` is torch_cuda's."""

    runtime = None
    device, is_cuda, is_cpu = PLACE, True, False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, owner, address):
        self = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype
        )
        # Queued work holds `contents` and not `owner`, so it keeps no allocation alive.
        self.contents, self.owner, self.address = values, owner, address
        return self

    @classmethod
    def like(cls, model):
        model = torch.empty_like(model)
        owner, address = cls.runtime.allocate(model.nbytes)
        if model.numel():
            data = torch.from_numpy(cls.runtime.gpu.memory.at(address, model.nbytes))
            model = data.view(model.dtype).as_strided(model.shape, model.stride())
        return cls(model, owner, address)

    def data_ptr(self):
        return self.address + self.storage_offset() * self.itemsize if self.numel() else 0

    def cpu(self):
        return torch.empty_like(self.contents).copy_(self)

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"DeviceTensor({self.dtype}, {tuple(self.shape)}, at {self.data_ptr():#x})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten.copy_.default:
            return _copy(*args, **kwargs)
        if op.is_view or op is aten._unsafe_view.default:
            views = op(args[0].contents, *args[1:], **kwargs)
            return tree_map_only(
                torch.Tensor, lambda v: cls(v, args[0].owner, args[0].address), views
            )
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(not tensor.is_cuda and tensor.ndim for tensor in given):
            if op not in (aten.index.Tensor, aten.index_put_.default):
                raise RuntimeError(f"{op} was given tensors on the host and on the device")
            cls.runtime.block()  # for the copy of the indices
        plain, named = tree_map_only(cls, lambda tensor: tensor.contents, (args, kwargs))
        if op._schema.is_mutable:
            target = kwargs.get("out", args[0])
            shape = target.shape

            def mutate():
                assert op(*plain, **named).shape == shape, f"{op} resized its output"

            _enqueue(mutate, given)
            return target
        if _needs_values(op, given):
            cls.runtime.block()
            models = op(*plain, **named)
        else:
            zeros = tree_map_only(torch.Tensor, torch.zeros_like, (plain, named))
            models = op(*zeros[0], **zeros[1])
        results = tree_map_only(torch.Tensor, cls.like, models)
        made = [leaf for leaf in tree_leaves(results) if isinstance(leaf, cls)]
        targets = [tensor.contents for tensor in made]
        if made and "empty" not in op.__name__:
            _enqueue(
                lambda: torch._foreach_copy_(targets, tree_leaves(op(*plain, **named))),
                given + made,
            )
        return results


def _needs_values(op, given):
    """For the result's shape, or for a number that goes to Python."""
    if op is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in given[1:])
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags))


def _enqueue(work, tensors):
    runtime = DeviceTensor.runtime
    addresses = [tensor.address for tensor in tensors if tensor.is_cuda]

    def run():
        for address in addresses:
            runtime.gpu.memory.at(address, 0)
        with torch.inference_mode():
            work()

    runtime.enqueue(run)


def _copy(target, source, non_blocking=False):
    runtime = DeviceTensor.runtime
    to, of = (tensor.contents if tensor.is_cuda else tensor for tensor in (target, source))
    _enqueue(lambda: to.copy_(of), (target, source))
    for tensor in (target, source):
        if not tensor.is_cuda and not (
            runtime.is_pinned(tensor, tensor is target) and non_blocking
        ):
            runtime.block()
    return target


class Placement(TorchFunctionMode):
    """Takes the calls that name a device, or pinned memory, before torch looks for a real GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return _move(args[0], PLACE)
        if function is torch.Tensor.to:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
            if device is not None and (args[0].is_cuda or _is_cuda(device)):
                return _move(args[0].to(dtype or args[0].dtype), device, non_blocking)
        elif kwargs.get("pin_memory"):
            values = function(*args, **kwargs | {"pin_memory": False})
            owner, _ = DeviceTensor.runtime.allocate(max(values.nbytes, 1), pinned=True)
            pinned = torch.from_numpy(owner)[: values.nbytes].view(values.dtype)
            return pinned.view(values.shape).copy_(values)
        elif function is not torch.device and _is_cuda(kwargs.get("device")):
            values = function(*args, **kwargs | {"device": "cpu"})
            if values.is_cuda or function in (torch.tensor, torch.as_tensor):
                return _move(values, PLACE)
            result = DeviceTensor.like(values)
            if "empty" not in function.__name__:
                _enqueue(lambda to=result.contents: to.copy_(values), [result])
            return result
        return function(*args, **kwargs)


def _move(tensor, device, non_blocking=False):
    if not _is_cuda(device):
        return tensor.cpu()
    return tensor if tensor.is_cuda else DeviceTensor.like(tensor).copy_(tensor, non_blocking)
