"""A stand-in for CUDA in a CPU-only torch: `with fake_cuda(): fedcl.run(..., device="cuda")`.

Tensors stay real CPU tensors, so autograd, vmap and the arithmetic are torch's own. A mark on a
storage says "on the GPU". A TorchFunctionMode answers `.device`, `.is_cuda`, `.to`, `.cpu`,
`.numpy` and `device=`. A TorchDispatchMode applies CUDA's rules to each aten call and hands the
mark on. `torch.cuda.CUDAGraph` records aten calls, undoes their effects and replays them with
Python scalars baked in. Modes are per thread and per process.

An index that is out of range ends the context, so every later call fails. Fused attention cannot
be differentiated under vmap. Other programs may hold a part of the memory.
"""

import re
import sys
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
LOG: Counter = Counter()  # (kind, what, file:line) -> count
PACKAGE = "/fedcl/"


class _State(threading.local):
    making = None  # where new storages go during this call: True, False, or None for "as inputs"
    ambient = False  # the Python-level call has a GPU argument, so its C++ temporaries are there
    graph = None
    quiet = False
    asserted = False  # a kernel's assertion has ended the context


S = _State()
MEMORY = SimpleNamespace(used=0, peak=0, total=0, card=0)
SYNC_MODE, RNG = [0], torch.Generator().manual_seed(1234)

MOVES = {"copy_", "_to_copy", "set_", "is_same_size", "_has_compatible_shallow_copy_type"}
INDEXED = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
ASSERTS = INDEXED | {"embedding", "_embedding_bag", "index_select", "gather", "scatter", "scatter_"}
TAKES_HOST_SCALAR = {"fill_", "masked_fill", "masked_fill_", "where", "index_fill_", "index_fill"}
SYNCS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "allclose",
    "_unique2",
    "bincount",
    "unique_dim",
    "unique_consecutive",
    "_linalg_check_errors",
    "_linalg_eigh",
    "_linalg_svd",
}
FLOAT_ONLY = {"mm", "bmm", "addmm", "baddbmm", "baddbmm_", "mv", "addmv", "dot", "convolution"}
UNORDERED = {  # see torch.use_deterministic_algorithms
    "index_add",
    "index_add_",
    "scatter_add",
    "scatter_add_",
    "scatter_reduce",
    "scatter_reduce_",
    "index_reduce_",
    "cumsum",
    "cumsum_",
    "bincount",
    "histc",
    "put_",
    "kthvalue",
    "median",
    "_adaptive_avg_pool2d_backward",
    "adaptive_max_pool2d_backward",
    "avg_pool3d_backward",
    "upsample_bilinear2d_backward",
    "reflection_pad2d_backward",
    "nll_loss2d_forward",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
}


def _where():
    frame = sys._getframe(1)
    while frame and PACKAGE not in frame.f_code.co_filename:
        frame = frame.f_back
    return f"{frame.f_code.co_filename.split(PACKAGE)[-1]}:{frame.f_lineno}" if frame else "?"


def _note(kind, what):
    LOG[kind, what, _where()] += 1


def _tensors(tree):
    found, nodes = [], [tree]
    for node in nodes:
        if isinstance(node, Tensor):
            found.append(node)
        elif isinstance(node, (list, tuple)):
            nodes.extend(node)
        elif isinstance(node, dict):
            nodes.extend(node.values())
    return found


def _storage(t):
    while _functorch.is_functorch_wrapped_tensor(t):
        t = _functorch.get_unwrapped(t)
    with torch._C.DisableTorchFunction():
        return t.untyped_storage()


def on_gpu(t):
    return getattr(_storage(t), "gpu", False)


def _mark(tree):
    for t in _tensors(tree):
        storage = _storage(t)
        if not getattr(storage, "gpu", False):
            storage.gpu, size = True, storage.nbytes()
            MEMORY.used += size
            weakref.finalize(storage, _free, size, MEMORY.card)
            if MEMORY.used > MEMORY.total:
                _fail("CUDA out of memory", torch.OutOfMemoryError)
            MEMORY.peak = max(MEMORY.peak, MEMORY.used)
    return tree


def _free(size, card):
    if card == MEMORY.card:  # What an earlier test has left does not count on this card.
        MEMORY.used -= size


def _wait(what):
    """The host waits for the device."""
    if S.quiet:
        return
    if S.graph is not None or SYNC_MODE[0] == "error":
        _note("sync in capture", what)
        raise RuntimeError(f"called a synchronizing CUDA operation ({what})")
    _note("sync", what)


def _fail(message, kind=RuntimeError):
    _note("error", message)
    raise kind(message)


@contextmanager
def _set(**values):
    before = {name: getattr(S, name) for name in values}
    vars(S).update(values)
    try:
        yield
    finally:
        vars(S).update(before)


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _form(t):
    return t.dtype, [s for s, n in zip(t.stride(), t.shape, strict=True) if n != 1]


def _check_attention(inputs):
    """Under vmap a fused kernel does not see that gradients are wanted, and keeps no log-sum-exp.
    CUDA raises in the backward pass (pytorch pull request 191085). It fuses no float64."""
    fused = torch.backends.cuda.mem_efficient_sdp_enabled() and inputs[0].dtype != torch.float64
    if not (fused and torch.is_grad_enabled()):
        return
    for t in filter(_functorch.is_batchedtensor, inputs):
        while _functorch.is_batchedtensor(t):
            t = _functorch.get_unwrapped(t)
        if t.requires_grad:
            _fail("fused attention has kept no log-sum-exp under vmap")


class Placement(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in ("device", "is_cuda", "is_cpu") and on_gpu(args[0]):
                return {"device": GPU, "is_cuda": True, "is_cpu": False}[attribute]
            return func(*args)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(args[0], Tensor):
            return self._move(name, args[0], list(args[1:]), kwargs)
        there = any(map(on_gpu, _tensors((args, kwargs))))
        if there and name == "numpy" and kwargs.get("force"):
            return self._move("cpu", args[0].detach(), [], {}).numpy()
        if there and name in ("numpy", "__array__"):
            _fail("can't convert cuda:0 device type tensor to numpy", TypeError)
        if there and name == "tolist":
            _wait(name)
        if there and name == "scaled_dot_product_attention":
            _check_attention(_tensors((args, kwargs)))
        making = None if kwargs.get("device") is None else _is_gpu(kwargs["device"])
        if making is not None and name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
            return self._move("to", args[0], [], kwargs)
        if making:
            kwargs["device"] = CPU
        if name in ("tensor", "as_tensor", "asarray", "new_tensor") and (making or there):
            with _set(making=False):
                made = func(*args, **kwargs)
            stays = making is False or (making is None and name == "tensor")
            return made if stays or on_gpu(made) else self._move("cuda", made, [], {})
        # On a CPU one_hot checks its range on the host; on CUDA it does not.
        quiet = name == "one_hot" and (len(args) > 1 or "num_classes" in kwargs)
        with _set(making=making, ambient=there, quiet=quiet):
            out = func(*args, **kwargs)
        return _mark(out) if there and name == "__deepcopy__" else out

    def _move(self, name, t, args, kwargs):
        target = {"cpu": False, "cuda": True}.get(name)
        if name == "cuda":
            args, kwargs = [], {}
        if args and isinstance(args[0], Tensor):
            target, args = on_gpu(args[0]), [args[0].dtype]
        elif args and isinstance(args[0], (str, int, torch.device)):
            target, args[0] = _is_gpu(args[0]), CPU
        elif kwargs.get("device") is not None:
            target, kwargs["device"] = _is_gpu(kwargs["device"]), CPU
        if target is not None and target != on_gpu(t):
            _wait("copy to the GPU" if target else "copy to the host")
            kwargs["copy"] = True
        with _set(making=target):
            return t.to(*args, **kwargs) if args else t.to(**{"device": CPU} | kwargs)


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given = _tensors((args, kwargs))
        places = [on_gpu(t) for t in given]
        there = S.making if S.making is not None else any(places) if given else S.ambient
        if S.asserted and (there or any(places)):
            _fail("CUDA error: device-side assert triggered")
        if any(places):
            self._check(func, name, args, kwargs, given, places)
        random = torch.Tag.nondeterministic_seeded in func.tags and there
        if random and kwargs.get("generator") is not None:
            _fail("Expected a 'cuda' device type for generator but found 'cpu'")
        if S.graph is not None:
            S.graph.touch([t for t, place in zip(given, places, strict=True) if place])
        try:
            with _device_generator() if random else nullcontext():
                out = func(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if any(places) and name in ASSERTS and re.search("out of (range|bounds)", str(error)):
                S.asserted = True
                _fail("CUDA error: device-side assert triggered")
            raise
        old = {id(_storage(t)) for t in given}
        new = [t for t in _tensors(out) if id(_storage(t)) not in old]
        if there:
            _mark(new)
            if S.graph is not None and not func.is_view and name != "_local_scalar_dense":
                S.graph.add(func, args, kwargs, out, new)
        return out

    def _check(self, func, name, args, kwargs, given, places):
        host = [t for t, place in zip(given, places, strict=True) if not place]
        masks = name in INDEXED and any(i is not None and i.dtype == torch.bool for i in args[1])
        filled = name != "index" and masks and args[2].numel() == 1 and not on_gpu(args[2])
        if (
            name in SYNCS
            or (masks and not filled)
            or func is torch.ops.aten.repeat_interleave.Tensor
        ):
            _wait(name)
        if name in FLOAT_ONLY and not given[0].is_floating_point():
            _fail(f"{name} is not implemented on CUDA for {given[0].dtype}")
        if name in UNORDERED and any(t.is_floating_point() for t in given):
            _note("not deterministic", name)
        if name in ("_fused_adam_", "_fused_adamw_"):  # by check_fast_path_restrictions in ATen
            dense = torch._prims_common.is_non_overlapping_and_dense_or_false
            for four in zip(*args[:4], strict=True):
                if any(_form(t) != _form(four[0]) or not dense(t) for t in four):
                    _fail("params, grads, exp_avgs, and exp_avg_sqs must have same layout")
        if name == "bmm" and args[0].shape[2] == 1 and args[0].numel() and args[1].numel():
            _note("needs a C compiler", "outer-product bmm")  # torch/_native/ops/bmm_outer_product
        if name in ("topk", "sort") and not kwargs.get("stable"):
            _note("ties", name)
        if not host:
            return
        if name in MOVES:
            if name == "copy_":
                _wait(name)
            return
        indexed = name in INDEXED and on_gpu(args[0])
        if indexed and (name == "index" or on_gpu(args[2]) or args[2].numel() == 1):
            if not filled:
                _wait("index or value from the host")
            return
        written = [kwargs.get("out"), args[0] if name.endswith("_") else None]
        scalars = torch.Tag.pointwise in func.tags or name in TAKES_HOST_SCALAR
        scalars = scalars or name.rstrip("_") in (
            "floor_divide",
            "eq",
            "ne",
            "lt",
            "le",
            "gt",
            "ge",
        )
        if not scalars or any(t.ndim or any(t is w for w in written) for t in host):
            _fail(f"Expected all tensors to be on the same device, cuda:0 and cpu, in {func}")


@contextmanager
def _device_generator():
    host = torch.default_generator.get_state()
    torch.default_generator.set_state(RNG.get_state())
    try:
        yield
    finally:
        RNG.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host)


@contextmanager
def _unseen():
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


class _Slot:
    """A tensor as a graph knows it: an address, which does not keep the memory alive."""

    def __init__(self, t):
        self.storage, self.dtype = weakref.ref(_storage(t)), t.dtype
        self.form, self.origin = (t.storage_offset(), t.shape, t.stride()), _where()

    def get(self):
        if (storage := self.storage()) is None:
            _fail(f"a graph reads memory that has been freed, first used at {self.origin}")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.form)


def _map(change, kind, node):
    if isinstance(node, (list, tuple)):
        return [_map(change, kind, n) for n in node]
    if isinstance(node, dict):
        return {k: _map(change, kind, n) for k, n in node.items()}
    return change(node) if isinstance(node, kind) else node


class Graph:
    def capture_begin(self, **_):
        self.calls, self.before, self.pool, S.graph = [], {}, {}, self

    def touch(self, tensors):
        for storage in map(_storage, tensors):
            if id(storage) not in self.pool and id(storage) not in self.before:
                self.before[id(storage)] = storage, storage.clone()

    def add(self, func, args, kwargs, out, new):
        self.pool |= {id(_storage(t)): _storage(t) for t in new}
        if torch.Tag.inplace_view not in func.tags:
            bake = lambda t: _Slot(t) if on_gpu(t) else t.detach().clone()  # noqa: E731
            fresh = [(i, _Slot(t)) for i, t in enumerate(_tensors(out)) if any(t is n for n in new)]
            self.calls.append((func, _map(bake, Tensor, (args, kwargs)), fresh))

    def capture_end(self):
        """Recording runs no kernel: what was there is unchanged, and what is new is rubbish."""
        S.graph = None
        with _unseen():
            for storage, kept in self.before.values():
                storage.copy_(kept)
            for storage in self.pool.values():
                storage.fill_(255)
        self.before = {}
        LOG["graph", "captures", ""] += 1

    def replay(self):
        LOG["graph", "replays", ""] += 1
        with _unseen():
            for func, given, fresh in self.calls:
                args, kwargs = _map(_Slot.get, _Slot, given)
                random = torch.Tag.nondeterministic_seeded in func.tags
                with _device_generator() if random else nullcontext():
                    out = _tensors(func(*args, **kwargs))
                for i, slot in fresh:
                    slot.get().copy_(out[i])


@contextmanager
def fake_cuda(memory=16 << 30, taken=0):
    """A card with so many bytes of `memory`, of which other programs have `taken` some."""
    MEMORY.total = memory - taken
    MEMORY.used = MEMORY.peak = 0
    MEMORY.card += 1
    S.asserted = False
    stream = SimpleNamespace(wait_stream=lambda other: None)
    answers = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "current_device": lambda: 0,
        "get_device_name": lambda *_: "stand-in",
        "get_device_properties": lambda *_: SimpleNamespace(total_memory=memory),
        "mem_get_info": lambda *_: (MEMORY.total - MEMORY.used, memory),
        "get_per_process_memory_fraction": lambda *_: 1.0,
        "memory_reserved": lambda *_: MEMORY.used,
        "empty_cache": lambda: None,
        "synchronize": lambda *_: _wait("synchronize"),
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: S.graph is not None,
        "current_stream": lambda *_: stream,
        "Stream": lambda *_: stream,
        "stream": lambda _: nullcontext(),
        "device": lambda _: nullcontext(),
        "CUDAGraph": Graph,
        "get_sync_debug_mode": lambda: SYNC_MODE[0],
        "set_sync_debug_mode": lambda mode: SYNC_MODE.__setitem__(0, mode),
        "manual_seed": RNG.manual_seed,
        "manual_seed_all": RNG.manual_seed,
        "get_rng_state": lambda *_: RNG.get_state(),
        "set_rng_state": lambda state, *_: RNG.set_state(state),
    }
    import torch._dynamo

    group = torch._C._group_tensors_by_device_and_dtype

    def grouped(*args):  # C++ sees the true device, and clip_grad_norm_ would move things there
        there = any(map(on_gpu, _tensors(args[0][0])))
        return {(GPU if there else d, t): own for (d, t), own in group(*args).items()}

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch._C, group.__name__, grouped))
        for name, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, answer))
        stack.enter_context(Placement())
        stack.enter_context(Rules())
        yield LOG
