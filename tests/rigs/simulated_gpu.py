"""A second torch device, "sim", made of CPU tensors: real values, a GPU's refusal to mix devices, and counters.

Importing this registers the device for good, so use a subprocess, and import it before the rest of shrinklab.
`insert(card)` chooses the card. With `meta=True` no floats are computed or stored, so that a model of real size can be
measured; token ids, indices and masks keep their values.

It does not cover Triton, `is_cuda` branches, the libraries' workspaces or fragmentation. llmcompressor's GPTQ kernel
counts as one launch, and gives the values of its reference implementation. The choice of attention kernel is a model of
CUDA's, which errs towards the kernel that takes most memory.
"""

import collections
import functools
import weakref
from dataclasses import dataclass

import torch
from compressed_tensors.utils.impl_backend import ImplBackend
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from shrinklab.runtime import device


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    capacity: int  # the bytes that the driver and CUDA's context leave to torch

    @property
    def has_bfloat16(self):
        return self.capability >= (8, 0)


L4, T4 = Card("Simulated L4", (8, 9), 23 * 10**9), Card("Simulated T4", (7, 5), 15 * 10**9)

_setup_privateuseone_for_python_backend("sim")
aten = torch.ops.aten
DEVICE = torch.device("sim", 0)
# launches, waits, copies, bytes_in, bytes_out, bytes (held now), peak, refusals, host_forwards and host_packs
COUNTS = collections.Counter()
TAKES_HOST_INDICES = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
WAITS = {aten._local_scalar_dense.default, aten._linalg_check_errors.default, aten.nonzero.default, aten.equal.default}
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default}
EXACT = (torch.int64, torch.bool)
_card, _meta, _sizes, _layouts = L4, False, {}, {}


def insert(card, meta=False):
    """Act as this card from now on, and start the counters again."""
    global _card, _meta
    _card, _meta, held = card, meta, COUNTS["bytes"]
    COUNTS.clear()
    COUNTS.update(bytes=held, peak=held)


def _allocate(storage):
    if storage._cdata in _sizes:
        return
    if COUNTS["bytes"] + storage.nbytes() > _card.capacity:
        COUNTS["refusals"] += 1
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()} bytes.")
    _sizes[storage._cdata] = storage.nbytes()
    COUNTS["bytes"] += storage.nbytes()
    COUNTS["peak"] = max(COUNTS["peak"], COUNTS["bytes"])
    weakref.finalize(storage, _free, storage._cdata)


def _free(key):
    COUNTS["bytes"] -= _sizes.pop(key)


def _map(function, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([_map(function, each) for each in value])
    if isinstance(value, dict):
        return {key: _map(function, each) for key, each in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


class Sim(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        if _meta and inner.is_meta == (inner.dtype in EXACT):
            inner = _like(inner, "cpu").zero_() if inner.is_meta else _like(inner, "meta")
        _allocate(inner.untyped_storage())
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=DEVICE, **layout)
        self.inner = inner
        return self

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Sim(parts["inner"])

    def __repr__(self):
        return f"Sim({self.inner!r})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.inner.data_ptr()

    def untyped_storage(self):
        return self.inner.untyped_storage()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, value):
        assert isinstance(value, Sim), "data of another device"
        torch._C.TensorBase.data.__set__(self, value)
        self.inner = value.inner

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs, tensors = dict(kwargs or {}), []
        _map(tensors.append, (args, kwargs))
        if op is aten.is_same_size.default:
            return args[0].shape == args[1].shape
        if op is aten.copy_.default:
            return _copy(args[1], args[0])
        _require_possible(op, args, kwargs, tensors)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "sim":
            target = _like(args[0], kwargs["device"], kwargs.get("dtype"))
            return _copy(args[0], target) if op is aten._to_copy.default else op(target, *args[1:], **kwargs)
        COUNTS["waits"] += op in WAITS
        COUNTS["launches"] += _launches(op)
        inner_args, inner_kwargs = _map(_unwrap, (args, kwargs))
        without_values = _meta and any(_unwrap(each).is_meta for each in tensors)
        if kwargs.get("device") is not None:
            inner_kwargs["device"] = torch.device("meta" if without_values else "cpu")
        result = _run_meta(op, inner_args, inner_kwargs) if without_values else op(*inner_args, **inner_kwargs)
        if op._schema.is_mutable:
            if "out" in kwargs:
                return kwargs["out"]
            if (alias := op._schema.arguments[0].alias_info) and alias.is_write:
                reshaped = torch.Tag.inplace_view in op.tags
                return return_and_correct_aliasing(op, args, kwargs, args[0]) if reshaped else args[0]
        return _map(Sim, result)


@functools.cache
def _launches(op):
    return not (op.is_view or "empty" in str(op))


def _require_possible(op, args, kwargs, tensors):
    host = [each for each in tensors if not isinstance(each, Sim) and each.ndim]
    if host and not (op in TAKES_HOST_INDICES and isinstance(args[0], Sim) and all(t.dtype in EXACT for t in host)):
        raise RuntimeError(f"{op}: tensors on sim and on cpu")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op}: a CPU generator")
    if op in PRODUCTS and args[0].dtype == torch.bfloat16 and not _card.has_bfloat16:
        COUNTS["emulated_products"] += 1


def _run_meta(op, args, kwargs):
    """Give results of the right layout. Most of torch's meta kernels are slow Python, so layouts are remembered."""
    if op in WAITS:
        return None if op is aten._linalg_check_errors.default else 1
    if op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
        return op(*args, **kwargs)
    if op._schema.is_mutable:
        return None
    key = op, repr(_map(lambda each: (each.shape, each.stride(), each.dtype), (args, kwargs)))
    if key not in _layouts:
        args, kwargs = _map(lambda each: _like(each, "meta"), (args, kwargs))
        _layouts[key] = op(*args, **kwargs)
    return _map(lambda each: _like(each, "meta"), _layouts[key])


def _like(tensor, where, dtype=None):
    if tensor.is_meta and where == "meta":
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=where)
    return torch.empty_like(_unwrap(tensor), device=where, dtype=dtype)


def _unwrap(value):
    return value.inner if isinstance(value, Sim) else value


def _copy(source, target, non_blocking=False):
    if not _unwrap(source).is_meta:
        _unwrap(target).copy_(_unwrap(source))
    elif not _unwrap(target).is_meta:
        _unwrap(target).fill_(1)
    if isinstance(source, Sim) == isinstance(target, Sim):
        COUNTS["launches"] += 1
    else:
        COUNTS.update({"waits": 1, "copies": 1, "bytes_in" if isinstance(target, Sim) else "bytes_out": target.nbytes})
    return target


def _factory(make):
    def on_device(*args, dtype=None, **_):
        is_float = make is not torch.arange and dtype not in EXACT
        return Sim(make(*args, dtype=dtype, device="meta" if _meta and is_float else "cpu"))

    return on_device


_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy, "PrivateUse1")
for _name in ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye"):
    _library.impl(_name, _factory(getattr(torch, _name.partition(".")[0])), "PrivateUse1")


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """Choose a kernel as CUDA does. With no fused one, the scores of all heads are held at once, in float32."""
    options = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    flash = _card.has_bfloat16 and query.dtype != torch.float32 and attn_mask is None
    efficient = not enable_gqa and (_card.has_bfloat16 or query.dtype != torch.bfloat16)
    if not isinstance(query, Sim) or not (flash or efficient):
        return _stock_attention(query, key, value, **options, enable_gqa=enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        options["attn_mask"] = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **options)[0]


def _count_host_forward(module, _, output):
    tracing = torch.nn.Module.__call__ is not _stock_call  # llmcompressor looks up one row to trace a model
    if isinstance(module, torch.nn.Linear | torch.nn.Embedding) and not tracing:
        COUNTS["host_forwards"] += output.is_cpu


def _free_bytes():
    return _card.capacity - COUNTS["bytes"]


_stock_attention, _stock_call = torch.nn.functional.scaled_dot_product_attention, torch.nn.Module.__call__
torch.nn.functional.scaled_dot_product_attention = _attention
torch.nn.modules.module.register_module_forward_hook(_count_host_forward)
torch.Tensor.pin_memory = lambda self: self
torch.sim.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
torch.accelerator.max_memory_allocated = lambda *_: COUNTS["peak"]
torch.accelerator.get_memory_info = lambda *_: (_free_bytes(), _card.capacity)
torch.accelerator.empty_cache = torch.accelerator.reset_peak_memory_stats = lambda *_: None
device.has_gpu = lambda: True
device.current = lambda: DEVICE
device.gpu_has_bfloat16 = lambda: _card.has_bfloat16
device.gpu = lambda: device.Gpu(_card.name, _card.capability, False, _free_bytes())


def _adapt_compressed_tensors():
    """Count layers that are packed or unpacked on the host, and move tensors without reassigning their class."""
    import sys

    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.offload import utils

    def counted(method):
        def call(cls, module, *args, **kwargs):
            COUNTS["host_packs"] += hasattr(module, "weight_scale") and module.weight_scale.is_cpu
            return method(cls, module, *args, **kwargs)

        return classmethod(call)

    for name in ("compress_module", "decompress_module"):
        setattr(BaseCompressor, name, counted(getattr(BaseCompressor, name).__func__))

    def send_tensors(value, *args, **kwargs):
        if not isinstance(value, torch.Tensor):
            return stock(value, *args, **kwargs)
        with torch.no_grad():
            moved = value.to(*args, **kwargs)
        if moved is value or not isinstance(value, torch.nn.Parameter):
            return moved
        return torch.nn.Parameter(moved, value.requires_grad)

    stock = utils.send_tensors
    for name, module in list(sys.modules.items()):
        if name.startswith("compressed_tensors") and vars(module).get("send_tensors") is stock:
            module.send_tensors = send_tensors


_adapt_compressed_tensors()


@ImplBackend.register("gptq_block_update", lambda weights, *_, **__: isinstance(weights, Sim), 0)
def _gptq_kernel(*args, **kwargs):
    COUNTS["launches"] += 1
    if not _meta:
        ImplBackend.call("gptq_block_update", *_map(_unwrap, args), **_map(_unwrap, kwargs))
