"""A device called "sim", whose tensors compute on the CPU but keep a GPU's rules: they do not mix
with CPU tensors, they have no float64 (as on MPS), and each wait for one is counted.

It changes torch for good, through private names, so it needs a process of its own. It says nothing
of real kernels, speed or memory.
"""

import contextlib
import traceback

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
WAITS = []  # the line of the project that caused each
NEEDS_VALUES = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.is_nonzero}
TAKES_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = local.shape, local.stride(), local.storage_offset()
        remote = cls._make_wrapper_subclass(cls, *layout, dtype=local.dtype, device="sim:0")
        remote.local = local
        return remote

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return compute(op, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        self.local = other.local

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)


def check(op, args, kwargs, tensors):
    """Raise what a GPU would, and count what it would wait for."""
    kind, remote = op.overloadpacket, any(isinstance(x, Remote) for x in tensors)
    if torch.float64 in [kwargs.get("dtype"), *(x.dtype for x in tensors)]:
        raise TypeError(f"no float64 on this device: {op}")
    indices = [x for x in args[1] if x is not None] if kind in TAKES_CPU_INDICES else []
    excused = indices if isinstance(args[0] if args else None, Remote) else []
    local = [x for x in tensors if x.ndim and not isinstance(x, Remote)]
    if remote and kind is not aten.copy_ and {*map(id, local)} - {*map(id, excused)}:
        raise RuntimeError(f"tensors on two devices: {op}")
    crosses = kind is aten._to_copy and "device" in kwargs
    crosses = crosses and (kwargs["device"].type == "sim") != remote
    waits_for_index = any(x.dtype == torch.bool or not isinstance(x, Remote) for x in indices)
    if kind in NEEDS_VALUES or waits_for_index or (crosses and not kwargs.get("non_blocking")):
        ours = [x for x in traceback.extract_stack() if "-packages" not in x.filename]
        WAITS.append(next(f"{x.name}:{x.lineno}" for x in ours[::-1] if x.filename != __file__))


def compute(op, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    target = kwargs["device"].type if kwargs.get("device") else None
    if target != "sim" and not any(isinstance(x, Remote) for x in tensors):
        return op(*args, **kwargs)
    check(op, args, kwargs, tensors)
    local_args, options = tree_map_only(Remote, lambda x: x.local, (args, dict(kwargs)))
    if target:
        options["device"] = torch.device("cpu")
    result = op(*local_args, **options)
    if target == "cpu":
        return result
    if op._schema.is_mutable and op._schema.returns and op._schema.returns[0].alias_info:
        changed = kwargs.get("out", args[0])
        if torch.Tag.inplace_view in op.tags:
            return return_and_correct_aliasing(op, args, kwargs, changed)
        return changed
    return tree_map_only(torch.Tensor, Remote, result)


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return compute(op, args, kwargs or {})


class Functions(TorchFunctionMode):
    """What torch would do with a kernel of the device's own, before an operation is dispatched."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.gru_cell:
            return function(*(x.cpu() for x in args)).to(args[0].device)
        if function is torch.tensor and kwargs.get("device"):
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if function in (F.scaled_dot_product_attention, F.multi_head_attention_forward):
            with sdpa_kernel(SDPBackend.MATH):
                return function(*args, **kwargs)
        return function(*args, **kwargs)


def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("sim")
    torch.sim.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    torch.sim.device = lambda *_: contextlib.nullcontext()
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    Operations().__enter__()
    Functions().__enter__()
