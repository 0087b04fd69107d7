"""Every private name and offset of PyTorch that nonlin uses, each behind a probe.

Any release of PyTorch may change these. Each function here says what it answers when its probe fails: always the
answer that sends the caller down a slower way through public interfaces.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.autograd import Function, forward_ad, profiler

from nonlin.probes import probe, require


class ModuleVariable(NamedTuple):
    """A global variable of one of PyTorch's modules. Compiled code reads it from the module's dict too."""

    namespace: dict[str, Any]
    name: str

    def read(self) -> Any:
        return self.namespace[self.name]


# What is at work on this thread.


@probe
def forward_mode_level() -> ModuleVariable:
    """The variable that is -1 outside `forward_ad.dual_level`."""
    level = ModuleVariable(vars(forward_ad), "_current_level")
    require(type(level.read()) is int and level.read() >= -1, "a level of -1 or more")
    return level


@probe
def _functorch_test() -> Callable[[], bool]:
    is_active = torch._C._are_functorch_transforms_active
    require(type(is_active()) is bool, "a truth value")
    return is_active


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work. If that cannot be known, True."""
    is_active, level = _functorch_test(), forward_mode_level()
    return is_active is None or level is None or is_active() or level.read() >= 0


@probe
def dispatch_mode_counter() -> Callable[[], int]:
    """A function that counts the active `TorchDispatchMode`s."""
    count = torch._C._len_torch_dispatch_stack
    require(type(count()) is int, "a count")
    return count


@probe
def _pre_dispatch_test() -> Callable[[], bool]:
    is_included, key = torch._C._dispatch_tls_is_dispatch_key_included, torch.DispatchKey.PreDispatch
    require(type(is_included(key)) is bool, "a truth value")
    return lambda: is_included(key)


def has_dispatch_mode() -> bool:
    """Whether a mode, such as make_fx's, must see each operator. If that cannot be known, True."""
    count, is_pre_dispatch = dispatch_mode_counter(), _pre_dispatch_test()
    return count is None or is_pre_dispatch is None or count() > 0 or is_pre_dispatch()


@probe
def profiler_flag() -> ModuleVariable:
    """The variable that is True while a profiler records."""
    flag = ModuleVariable(vars(profiler), "_is_profiler_enabled")
    require(type(flag.read()) is bool, "a truth value")
    return flag


def is_profiling() -> bool:
    """Whether a profiler records. If that cannot be known, True."""
    flag = profiler_flag()
    return flag is None or flag.read()


@probe
def _tracing_state_accessors() -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return torch._C._get_tracing_state, torch._C._set_tracing_state  # type: ignore[attr-defined]


@contextmanager
def jit_tracing_paused() -> Iterator[None]:
    """Make sizes ints again under torch.jit.trace. If that cannot be done, the tracer warns when they are read."""
    accessors = _tracing_state_accessors()
    if accessors is None or (state := accessors[0]()) is None:
        yield
        return
    _, set_state = accessors
    set_state(None)
    try:
        yield
    finally:
        set_state(state)


@probe
def _mode_switches() -> tuple[Callable[[], Any], Callable[[], Any]]:
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes, torch._C.DisableTorchFunction


def can_disable_modes() -> bool:
    """Whether `dispatch_modes_disabled` and `torch_function_disabled` do anything."""
    return _mode_switches() is not None


def dispatch_modes_disabled() -> AbstractContextManager[Any]:
    """Hide the operators in the block from every `TorchDispatchMode`."""
    switches = _mode_switches()
    return nullcontext() if switches is None else switches[0]()


def torch_function_disabled() -> AbstractContextManager[Any]:
    """Hide the calls in the block from every `__torch_function__`, of modes and of subclasses."""
    switches = _mode_switches()
    return nullcontext() if switches is None else switches[1]()


# Autograd.


@probe
def _forward_grad_test() -> Callable[[], bool]:
    is_enabled = torch._C._is_fwd_grad_enabled
    require(type(is_enabled()) is bool, "a truth value")
    return is_enabled


def is_in_function_forward() -> bool | None:
    """Whether the `forward` of an `autograd.Function` is running, or None if that cannot be known."""
    if (is_forward_grad_enabled := _forward_grad_test()) is None:
        return None
    return not (torch.is_grad_enabled() or is_forward_grad_enabled() or torch.is_inference_mode_enabled())


@probe
def _builtin_apply() -> Callable[[type[Function]], Callable[..., Any]]:
    def find(function: type[Function]) -> Callable[..., Any]:
        return super(Function, function).apply  # type: ignore[misc, no-any-return]

    require(isinstance(find(Function), BuiltinFunctionType), "a built-in `apply` beneath `Function.apply`")
    return find


def unchecked_apply(function: type[Function]) -> Callable[..., Any]:
    """`function.apply` without its checks for torch.func, which the caller has made. Failing that, `apply` itself."""
    find = _builtin_apply()
    return function.apply if find is None else find(function)


class AutogradKey(NamedTuple):
    """What an operator's kernel for the Autograd dispatch key needs, to work as a built-in operator's does."""

    # (operator, keys, *arguments) runs the operator on the dispatch keys after Autograd.
    redispatch: Callable[..., Any]
    # From a Function, makes an `apply` that records a node at the current level of torch.func alone.
    single_level_apply: Callable[[type[Function]], Callable[..., Any]]


@probe
def autograd_key() -> AutogradKey:
    """Without this, `torch.library.register_autograd` serves, and torch.func goes through `Function.apply`.

    A stored graph then refuses forward mode, which no public interface gives an operator.
    """
    from torch._functorch.utils import enable_single_level_autograd_function
    from torch.autograd.function import _SingleLevelFunction

    below_autograd, later_keys = torch._C._AutoDispatchBelowAutograd, torch._C._after_autograd_keyset
    set_forward_grad = forward_ad._set_fwd_grad_enabled

    def redispatch(operator: Any, keys: Any, *arguments: Any) -> Any:
        with below_autograd():
            return operator.redispatch(keys & later_keys, *arguments)

    def single_level_apply(function: Any) -> Callable[..., Any]:
        def forward(*arguments: Any) -> Any:
            with torch.enable_grad(), set_forward_grad(True):  # the levels below this one must record too
                return function.forward(*arguments)

        methods = {name: staticmethod(getattr(function, name)) for name in ("setup_context", "backward", "jvp")}
        single: Any = type(function.__name__, (_SingleLevelFunction,), {"forward": staticmethod(forward), **methods})

        def apply(*arguments: Any) -> Any:
            with enable_single_level_autograd_function():
                return single.apply(*arguments)

        return apply

    return AutogradKey(redispatch, single_level_apply)


class LegacyVmap(NamedTuple):
    """The older vmap behind `is_grads_batched` and `jacobian(vectorize=True)`, which takes no batching rules."""

    is_batched: Callable[[Tensor], bool]
    unwrap: Callable[[Tensor, int], Tensor]  # (x, level) gives x with that level's batch as its first axis
    wrap: Callable[[Tensor, int], Tensor]  # the inverse


@probe
def legacy_vmap() -> LegacyVmap:
    """Without this, PyTorch itself refuses our operator on such tensors."""
    remove, add = torch._remove_batch_dim, torch._add_batch_dim
    return LegacyVmap(
        torch._C._functorch.is_legacy_batchedtensor,
        unwrap=lambda x, level: remove(x, level, 1, 0),
        wrap=lambda x, level: add(x, 0, level),
    )


def is_legacy_batched(x: Any) -> bool:
    vmap = legacy_vmap()
    return vmap is not None and isinstance(x, Tensor) and vmap.is_batched(x)


class Views(NamedTuple):
    """What autograd knows of views."""

    base_of: Callable[[Tensor], Tensor]  # the tensor that it is a view of, or itself
    is_restricted: Callable[[Tensor], bool]  # whether it is a view that autograd lets nobody change in place


@probe
def views() -> Views:
    """Without this, a result goes into `out` by `copy_`."""
    from torch._C._autograd import CreationMeta, _get_creation_meta

    require(hasattr(Tensor, "_base"), "Tensor._base")
    unrestricted = CreationMeta.DEFAULT
    return Views(
        base_of=lambda x: x if x._base is None else x._base,
        is_restricted=lambda x: x._base is not None and _get_creation_meta(x) != unrestricted,
    )


class Checkpointing(NamedTuple):
    """What `torch.utils.checkpoint` holds while it runs."""

    # Gives the innermost (pack, unpack) hooks for saved tensors, or None.
    saved_tensors_hooks: Callable[[], tuple[Any, Any] | None]
    frame_type: type  # of its record of one checkpointed region


@probe
def checkpointing() -> Checkpointing:
    from torch._C._autograd import _top_saved_tensors_default_hooks
    from torch.utils.checkpoint import _CheckpointFrame

    require(isinstance(_top_saved_tensors_default_hooks(True), tuple | None), "a pair of hooks, or None")
    return Checkpointing(lambda: _top_saved_tensors_default_hooks(True), _CheckpointFrame)


# Modules. Dynamo traces these functions but cannot trace a probe, so the probes run on import.


@probe
def _hook_tables() -> bool:
    module = nn.Module()
    for kind in ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"):
        tables = getattr(module, f"_{kind}"), getattr(nn.modules.module, f"_global_{kind}")
        require(all(isinstance(table, Mapping) for table in tables), f"tables of {kind}")
    return True


@probe
def _child_table() -> bool:
    parent = nn.Module()
    parent.add_module("child", child := nn.Module())
    require(parent._modules == {"child": child}, "a table of children")
    return True


_HAS_HOOK_TABLES, _HAS_CHILD_TABLE = _hook_tables(), _child_table()
_GLOBAL_HOOKS = nn.modules.module
# The method by which DataParallel copies a module, if there is one.
REPLICATION_METHODS = tuple(name for name in ["_replicate_for_data_parallel"] if hasattr(nn.Module, name))


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of this module runs any hook, its own or a global one. If that cannot be known, True."""
    return not _HAS_HOOK_TABLES or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _GLOBAL_HOOKS._global_forward_hooks
        or _GLOBAL_HOOKS._global_forward_pre_hooks
        or _GLOBAL_HOOKS._global_backward_hooks
        or _GLOBAL_HOOKS._global_backward_pre_hooks
    )


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """The module's children, under each name that they have. Do not change the result."""
    if _HAS_CHILD_TABLE:
        return module._modules
    return {name: child for name, child in module.named_modules(remove_duplicate=False) if name and "." not in name}


# Jagged tensors.


@probe
def _jagged_attributes() -> bool:
    from torch.nested._internal.nested_tensor import NestedTensor

    require(hasattr(NestedTensor, "_maybe_min_seqlen") and hasattr(NestedTensor, "_maybe_max_seqlen"), "known lengths")
    return True


def known_length_range(jagged: Any) -> tuple[int | None, int | None]:
    """The shortest and longest entry of a jagged tensor, where PyTorch has them at hand. Finding them stalls a GPU."""
    return (jagged._maybe_min_seqlen, jagged._maybe_max_seqlen) if _jagged_attributes() else (None, None)


# Threads and memory.


@probe
def openmp_functions() -> tuple[int, int]:
    """The addresses of `GOMP_parallel` and `omp_get_thread_num` in PyTorch's OpenMP. Without them, our workers serve.

    A symbol is looked up in the libraries that torch is linked to. Builds for macOS and Windows have another ABI.
    """
    library = ctypes.CDLL(torch._C.__file__)
    parallel = ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value
    thread_number = ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p).value
    return parallel or 0, thread_number or 0


class Allocators(NamedTuple):
    """What Inductor's code allocates with, which skips the dispatcher. Each takes a shape, strides and a dtype."""

    cpu: Callable[..., Tensor]
    cuda: Callable[..., Tensor]  # on the current device
    current_cuda_device: Callable[[], int]


@probe
def allocators() -> Allocators:
    """Without these, `torch.empty_strided` serves."""
    guards: Any = torch._C._dynamo.guards
    y = guards._empty_strided_cpu((2, 3), (1, 2), torch.float16)
    require((type(y), y.shape, y.stride(), y.dtype) == (Tensor, (2, 3), (1, 2), torch.float16), "that layout")
    current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)  # builds for the CPU lack it
    return Allocators(guards._empty_strided_cpu, guards._empty_strided_cuda, current_device)


# What the compiled fast path reads of a tensor. It is off without any of these.


class DLTensor(ctypes.Structure):
    """As in dlpack.h."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class DLPackExchangeTable(ctypes.Structure):
    """`DLPackExchangeAPI` in dlpack.h. Only the version may be read until it is known to be 1."""

    _fields_ = (
        ("major_version", ctypes.c_uint32),
        ("minor_version", ctypes.c_uint32),
        ("previous_table", ctypes.c_void_p),
        ("managed_tensor_allocator", ctypes.c_void_p),
        ("managed_tensor_from_py_object_no_sync", ctypes.c_void_p),
        ("managed_tensor_to_py_object_no_sync", ctypes.c_void_p),
        ("dltensor_from_py_object_no_sync", ctypes.c_void_p),
    )


def _sample(size: int = 24) -> Tensor:
    return torch.empty(size, dtype=torch.float32, device="cpu")


@probe
def dlpack_describer() -> int:
    """The address of the C function that fills a `DLTensor` from a tensor."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    open_capsule = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    table = DLPackExchangeTable.from_address(open_capsule(Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api"))
    require(table.major_version == 1, "version 1 of DLPack")
    address: int = table.dltensor_from_py_object_no_sync
    require(address, "dltensor_from_py_object_no_sync, which DLPack allows to be null")

    x, found = _sample().as_strided((2, 3), (1, 4), 5), DLTensor()
    describe = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(DLTensor))(address)
    require(describe(x, found) == 0 and (found.rank, found.bits) == (2, 32), "the tensor's rank and dtype")
    require(found.data + found.byte_offset == x.data_ptr(), "the tensor's address")
    require((found.shape[:2], found.strides[:2]) == ([2, 3], [1, 4]), "the tensor's shape and strides")
    return address


class StorageOffsets(NamedTuple):
    """The way from a tensor to the bounds of its storage, which DLPack does not give. Offsets count words."""

    tensor_impl: int  # in the Python object
    storage_impl: int  # in the TensorImpl
    data: int  # in the StorageImpl
    size: int  # in the StorageImpl; it counts bytes


_WORDS_SEARCHED = 8  # a TensorImpl and a StorageImpl are each longer than this


def _offsets_in(x: Tensor) -> StorageOffsets:
    def find(value: int, address: int, words: int = _WORDS_SEARCHED) -> int:
        return list((ctypes.c_size_t * words).from_address(address)).index(value)

    storage = x.untyped_storage()
    return StorageOffsets(
        find(x._cdata, id(x), type(x).__basicsize__ // 8),
        find(storage._cdata, x._cdata),
        find(storage.data_ptr(), storage._cdata),
        find(storage.nbytes(), storage._cdata),
    )


@probe
def storage_offsets() -> StorageOffsets:
    """They are found by searching for known values, and must agree on tensors that differ in every way at hand."""
    resized = _sample(777)[5:]
    resized.untyped_storage().resize_(1234)
    borrowed = torch.frombuffer(bytearray(404), dtype=torch.uint8)
    found = {_offsets_in(x) for x in (_sample(), resized, borrowed, nn.Parameter(_sample(333)))}
    require(len(found) == 1, "one layout for all tensors")
    return found.pop()


@probe
def guard_maker() -> Callable[[Sequence[Tensor]], Callable[..., bool]]:
    """Makes Dynamo's test of what DLPack leaves out: dispatch keys, the thread's too, and `requires_grad`."""
    from torch._C._dynamo.guards import TensorGuards

    def make(tensors: Sequence[Tensor]) -> Callable[..., bool]:
        any_sizes: Any = [[None] * x.ndim for x in tensors]
        return TensorGuards(*tensors, dynamic_dims_sizes=any_sizes, dynamic_dims_strides=any_sizes).check

    def check() -> None:
        guard = make([x := _sample()])
        require(guard(_sample(7)) is True, "another size to pass")
        require(not guard(_sample().requires_grad_()), "`requires_grad` to count")
        require(not guard(x.view(torch.complex64).conj().imag), "a pending negation to count")
        with torch.inference_mode():
            require(not guard(x), "the thread's dispatch keys to count")

    with ThreadPoolExecutor(1) as fresh_thread:  # this one may be inside the dispatcher, with keys switched off
        fresh_thread.submit(check).result()
    return make


# Compilers.


@probe
def functionalization_mode() -> type:
    """The mode through which graphs pass on their way to a compiler or to core operators.

    Without it, our operator stays in those graphs as it is.
    """
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    return FunctionalTensorMode


@probe
def cacheable_functions() -> dict[str, Any]:
    """The table of functions that AOTAutograd's cache accepts in a graph. Without it, our graphs skip that cache.

    Inductor has a setting for this, but its value is part of the cache key of every graph in the process.
    """
    from torch._dynamo.trace_rules import torch_non_c_binding_in_graph_functions

    require(isinstance(torch_non_c_binding_in_graph_functions, dict), "a table by name")
    return torch_non_c_binding_in_graph_functions


def mark_cacheable(function: Callable[..., Any]) -> None:
    """The function's arguments must then say all that its graph depends on."""
    if table := cacheable_functions():
        in_graph_rule = next(iter(table.values()))  # every entry has this one
        table[f"{function.__module__}.{function.__name__}"] = in_graph_rule


def is_inductor_loaded() -> bool:
    return "torch._inductor.compile_fx" in sys.modules


class Inductor(NamedTuple):
    """What a pass over Inductor's joint graph needs."""

    joint_passes: list[Any]  # each has `apply(graph)`, which counts its changes
    trace: Callable[[Callable[..., Any], list[Any]], fx.GraphModule]  # on fake tensors, with Inductor's decompositions
    fake_mode_of: Callable[[list[Any]], Any]
    storage_of: Callable[[fx.Node], int | None]
    emulates_precision_casts: Callable[[], bool]


@probe
def inductor() -> Inductor:
    """Without this, each call stays one operator, and nothing is fused with it."""
    from torch._guards import detect_fake_mode
    from torch._inductor import config
    from torch._inductor.fx_passes.joint_graph import pass_patterns
    from torch._inductor.fx_utils import get_node_storage
    from torch._inductor.pattern_matcher import fwd_only

    require(isinstance(pass_patterns, list) and all(hasattr(each, "apply") for each in pass_patterns), "passes")
    require(type(config.emulate_precision_casts) is bool, "a truth value")
    return Inductor(pass_patterns, fwd_only, detect_fake_mode, get_node_storage, lambda: config.emulate_precision_casts)
