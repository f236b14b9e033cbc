"""Watch a run: which line made each node, wrote to each storage and ran each backward.

The recorder decides nothing. Each family of failure listens to it, and diagnoses its own errors.
"""

import contextlib
import functools
import inspect
import itertools
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizers
from torch.overrides import TorchFunctionMode

from gradclinic import _torch
from gradclinic._frames import is_users
from gradclinic.explain import sites
from gradclinic.explain.history import Graph, leading_to, mark_failed, mark_freed, node_of
from gradclinic.explain.records import (
    CHANGES,
    TICKS,
    Backward,
    Call,
    Op,
    Pass,
    Write,
    origin_of,
    storage_of,
    tensors_in,
)
from gradclinic.explain.report import Finding
from gradclinic.graph.nodes import saved_tensors, walk

# Calls that neither compute nor write. The two that start a backward are seen at the engine instead.
_PASS_THROUGH = frozenset({
    "dim", "size", "numel", "stride", "is_floating_point", "is_complex", "is_contiguous", "__len__",
    "__hash__", "untyped_storage", "data_ptr", "element_size", "backward", "grad",
    "_record_function_enter_new", "_record_function_exit",
})  # fmt: skip
_TENSOR_PROPERTIES = frozenset({"data", "grad", "T", "mT", "H", "mH", "real", "imag"})


class Family:
    """One family of failure. It overrides the events that it needs."""

    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder

    def before_change(self, call: Call) -> None:
        """A call is about to write, or to change a flag or a mode. Those that only compute skip this."""

    def after_call(self, call: Call) -> None: ...

    def wrote(self, tensor: Tensor, write: Write) -> None: ...

    def before_backward(self, backward: Backward) -> None: ...

    def after_backward(self, backward: Backward) -> None: ...

    def diagnose(self, error: BaseException, during: Call | Backward | None) -> Finding | None:
        """Explain an error: as it leaves a call or a backward, and again (with None) as it ends the run."""
        return None

    def conclude(self) -> list[Finding]:
        """The faults seen so far that raised nothing."""
        return []


class Recorder(TorchFunctionMode):
    """Sees every call into torch, on the threads where it is the mode and inside backward."""

    def __init__(self) -> None:
        self.send: Callable[[Any], None] | None = None  # to whoever joins the ranks' records
        self.graph = Graph()
        self.families: list[Family] = []
        self.notes: dict[str, None] = {}
        self.last_writes: weakref.WeakKeyDictionary[Any, Write] = weakref.WeakKeyDictionary()
        self._explained: tuple[str, Finding, int] | None = None  # the latest error's message, why, and when
        self._listeners: dict[str, list[Callable[..., None]]] = defaultdict(list)
        self.undo = contextlib.ExitStack()
        self._steps: dict[int, tuple[Call, int]] = {}  # by thread, with the depth that the mode goes back to

    def start(self, families: Sequence[Callable[["Recorder"], Family]]) -> None:
        self.families = [family(self) for family in families]
        for family, event in itertools.product(self.families, vars(Family)):
            if not event.startswith("_") and getattr(type(family), event) is not getattr(Family, event):
                self._listeners[event].append(getattr(family, event))
        self.wrap(*_torch.RUN_BACKWARD, self._run_backward)
        self.wrap(*_torch.APPLY_FUNCTION, self._apply_function)
        self.wrap(*_torch.MAKE_VARIABLE, lambda make, *args, **kw: self.record("Variable", make, args, kw))
        for layer in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder):
            self.wrap(layer, _torch.MODULE_CALL.co_name, self._attend)
        self.undo.enter_context(optimizers.register_optimizer_step_pre_hook(self._before_step))
        self.undo.enter_context(optimizers.register_optimizer_step_post_hook(self._after_step))

    def stop(self) -> None:
        self.undo.close()
        self._steps, self.families = {}, []
        self._listeners.clear()

    # Tools for the families.

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Until recording stops, turn `owner.name(...)` into `around(original, ...)`."""
        original, own = getattr(owner, name), vars(owner).get(name)
        on_class = isinstance(owner, type) and getattr(original, "__self__", None) is owner
        method = inspect.getattr_static(owner, name) if on_class else None

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if method is not None:
                if not self.families:  # bound during a recording that has ended
                    return getattr(args[0], name)(*args[1:], **kwargs)
                return around(method.__get__(None, args[0]), *args, **kwargs)
            if torch.compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        _torch.never_compile(wrapper)
        _torch.never_compile(getattr(around, "func", around))
        setattr(owner, name, classmethod(wrapper) if on_class else functools.wraps(original)(wrapper))
        self.undo.callback(*((delattr, owner, name) if own is None else (setattr, owner, name, own)))

    @functools.partial(_torch.never_compile, nor_its_calls=True)
    def safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """Do some bookkeeping, unseen by the recorder. A fault in it must never reach the user's run."""
        try:
            with _torch.unobserved():
                return action(*args)
        except Exception as fault:
            note = f"the recorder missed something, by a fault of its own ({type(fault).__name__})."
            self.notes[note] = None
            return None

    def now(self, name: str) -> Op:
        return Op(name, sites.here(), next(TICKS))

    @_torch.never_compile
    def record(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any, **facts: Any) -> Any:
        """Run `func` as one call of the user's, and tell the families about it."""
        call = self.safely(self._begin, name, args, kwargs, facts, sys._getframe(1))
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            self.safely(self.diagnose, error, call)
            raise
        if call is not None:
            self.safely(self._end, call, result)
        return result

    def diagnose(self, error: BaseException, during: Call | Backward | None) -> Finding | None:
        """The first family's answer. An error keeps the finding from where it was raised as it rises."""
        began = during.run.op.tick if isinstance(during, Backward) else during.tick if during else -1
        if self._explained and self._explained[2] > began and self._explained[0] in str(error):
            return self._explained[1]
        for family in self.families:
            if finding := family.diagnose(error, during):
                self._explained = (str(error), finding, next(TICKS))
                return finding
        return None

    # Calls.

    @_torch.never_compile
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "op")
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "__name__", "")
            # Optimizers and clipping touch every `.grad` at every step, and tell nothing by it.
            routine = attribute == "grad" and not is_users(sys._getframe(1).f_code.co_filename)
            if routine or (name == "__get__" and attribute not in _TENSOR_PROPERTIES):
                return func(*args, **kwargs)
            name = f".{attribute}" if name == "__get__" else f".{attribute} ="
        elif name in _PASS_THROUGH:
            return func(*args, **kwargs)
        return self.record(name, func, args, kwargs)

    def _apply_function(self, apply: Callable[..., Any], custom: type, *args: Any, **kwargs: Any) -> Any:
        name = "checkpoint" if custom.__name__ == "CheckpointFunction" else custom.__name__
        if name == "CompiledFunction":
            self.notes["code under torch.compile is seen as one op; run without it to see inside."] = None
        return self.record(name, apply, args, kwargs, custom=custom)

    def _attend(self, call: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Under any mode, attention layers leave their fused path for inference, and give other numbers."""
        weights = () if layer.training else tuple(layer.parameters())
        if layer.training or (torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)):
            return call(layer, *args, **kwargs)
        with _torch.mode_set(self, False):
            name = type(layer).__name__
            return self.record(name, lambda *_, **__: call(layer, *args, **kwargs), (args, weights), kwargs)

    def _begin(self, name: str, args: Any, kwargs: Any, facts: Any, frame: FrameType) -> Call | None:
        if _torch.out_of_sight():
            return None
        call = Call(name, args, kwargs, frame)
        if facts:
            vars(call).update(facts)
        if call.targets or name in CHANGES or call.collective:
            if call.targets or name in (".data =", "numpy", "__array__"):
                self.graph.watch_saved()
            for listener in self._listeners["before_change"]:
                listener(call)
        return call

    def _end(self, call: Call, result: Any) -> None:
        call.outputs = outputs = tensors_in((result,))
        versions = _torch.versions(call.inputs)
        if call.targets or versions != call.versions:
            announced = set(map(id, call.targets))
            for tensor, before, after in zip(call.inputs, call.versions, versions, strict=True):
                # A custom Function's own writes were seen one by one, on their own lines.
                if id(tensor) in announced or (after != before and call.custom is None):
                    outputs.append(tensor)
                    self._wrote(tensor, Write(call.op, before, after))
        self.graph.tag(call)
        for listener in self._listeners["after_call"]:
            listener(call)

    def _wrote(self, tensor: Tensor, write: Write) -> None:
        if (storage := storage_of(tensor)) is not None:
            self.last_writes[storage] = write
            for listener in self._listeners["wrote"]:
                listener(tensor, write)

    # Optimizers.

    @_torch.never_compile
    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and not any((*args[1:], *kwargs.values())):  # no closure
            self.safely(self._begin_step, optimizer, sys._getframe(1))

    def _begin_step(self, optimizer: Any, frame: FrameType) -> None:
        """Record a step of one of torch's own optimizers as one write, not as its many small ops."""
        depth = _torch.mode_depth(self)
        if depth is None or not type(optimizer).step.__module__.startswith("torch.optim."):
            return
        stepped = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        fused = any(group.get("fused") for group in optimizer.param_groups)
        name = f"{'fused ' * fused}{type(optimizer).__name__}.step"
        call = self._begin(name, stepped, {}, {"targets": stepped}, frame)
        if call is not None:
            self._steps[threading.get_ident()] = (call, depth)
            _torch.place_mode(self, None)

    @_torch.never_compile
    def _after_step(self, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and threading.get_ident() in self._steps:
            call, depth = self._steps.pop(threading.get_ident())
            self.safely(_torch.place_mode, self, depth)
            self.safely(self._end, call, None)

    # Backward.

    def _run_backward(self, run: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._after_step()  # a step that raised never got there
        backward = self.safely(self._begin_backward, outputs, args, kwargs)
        try:
            # torch takes the mode off on the way here; checkpoints and hooks run user code in backward.
            with _torch.mode_set(self, True):
                gradients = run(outputs, *args, **kwargs)
        except RuntimeError as error:
            if backward is not None:
                self.safely(self._fail_backward, backward, error)
            raise
        if backward is not None:
            self.safely(self._end_backward, backward, gradients)
        return gradients

    def _begin_backward(self, outputs: Any, args: Any, kwargs: Any) -> Backward | None:
        if _torch.out_of_sight():
            return None
        _, keep_graph, _, inputs, *_ = args
        accumulates = kwargs["accumulate_grad"]
        op = self.now("backward" if accumulates else "autograd.grad")
        outer = _torch.running_node()
        if outer is not None:
            op = (origin_of(outer).op or op)._replace(tick=op.tick)
        nodes = list(walk(map(node_of, outputs)))
        run = Pass(op, accumulates, frees=not keep_graph, nested=outer is not None)
        backward = Backward(
            run,
            tuple(outputs),
            tuple(inputs),
            leading_to(inputs, nodes) if inputs else nodes,
        )
        for listener in self._listeners["before_backward"]:
            listener(backward)
        return backward

    def _end_backward(self, backward: Backward, gradients: Any) -> None:
        backward.gradients.extend(tensors_in(gradients or ()))
        if built := [gradient for gradient in backward.gradients if gradient.grad_fn is not None]:
            self.graph.tag_gradients(built, backward.run.op, list(walk(map(node_of, backward.outputs))))
        for listener in self._listeners["after_backward"]:
            listener(backward)
        mark_freed(backward.nodes, backward.run)

    def _fail_backward(self, backward: Backward, error: RuntimeError) -> None:
        self.diagnose(error, backward)
        mark_failed(backward.nodes)
        recorded = [node for node in backward.nodes if origin_of(node).op]
        mark_freed([n for n in recorded if any(s.state == "freed" for s in saved_tensors(n))], backward.run)
