"""Records the operators that a function calls, on fake tensors, as an FX graph.

This does the job of `make_fx`, which cannot run beside other threads: it patches `nn.Module` for
the whole process, and needs a model's weights to be swapped for its inputs. A dispatch mode belongs
to one thread, and this one recognises the weights where they are.
"""

import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._dynamo import eval_frame
from torch._functorch import config as functorch_config
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, autograd_would_have_decomposed
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

# Dispatch modes save and restore a few global flags, so two recordings must not overlap.
_LOCK = threading.RLock()


def record(
    function: Callable[..., Sequence[torch.Tensor]],
    weights: Mapping[str, torch.Tensor],
    inputs: Sequence[torch.Tensor],
) -> fx.Graph:
    """Records `function(*inputs)`. No real tensor is computed or written.

    The graph's placeholders are the weights and then the inputs. Any other tensor that the function
    reads becomes a `get_attr` node, with the tensor in `meta["constant"]`. A node that gives one
    tensor has a fake of it in `meta["val"]`.
    """
    with _LOCK, torch.inference_mode(False), torch.no_grad(), _without_torch_compile():
        # A kernel that PyTorch does not dispatch must raise, rather than run on null pointers.
        with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            fakes = FakeTensorMode(allow_non_fake_inputs=True)
        recorder = _Recorder(fakes, weights)
        fake_inputs = [recorder.add_input(x) for x in inputs]
        with fakes, recorder:
            results = function(*fake_inputs)
        recorder.graph.output([recorder.node_of(x) for x in results])
        return recorder.graph


def _without_torch_compile() -> AbstractContextManager[Any]:
    """PyTorch 2.11 has only a global switch, so other threads run eagerly meanwhile."""
    in_this_thread = getattr(eval_frame, "_use_eager_on_nested_compile", None)
    return in_this_thread() if in_this_thread else torch.compiler.set_stance("force_eager")


class _Recorder(TorchDispatchMode):
    def __init__(self, fakes: FakeTensorMode, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.graph, self._fakes = fx.Graph(), fakes
        # These are keyed by a tensor's id. The nodes keep their tensors alive, so none is reused.
        self._nodes: dict[int, fx.Node] = {}
        self._names: dict[int, list[fx.Node]] = {}  # A tied weight has several placeholders.
        for name, weight in weights.items():
            self._names.setdefault(id(weight), []).append(self.graph.placeholder(name))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise PyTorch would stop running compiled code in every thread."""
        return True

    def add_input(self, real: torch.Tensor) -> torch.Tensor:
        return self._bind(self.graph.placeholder("input"), self._fake(real))

    def node_of(self, tensor: torch.Tensor, is_table: bool = False) -> fx.Node:
        """Of a tied weight's names, an embedding takes the first and the LM head the last."""
        if id(tensor) in self._nodes:
            return self._nodes[id(tensor)]
        if isinstance(tensor, FakeTensor):
            raise RuntimeError("it reads a tensor that an earlier forward pass left behind")
        if names := self._names.get(id(tensor)):
            node = names[0 if is_table else -1]
        else:
            node = self._nodes[id(tensor)] = self.graph.create_node("get_attr", "constant")
            node.meta["constant"] = tensor
        if "val" not in node.meta:
            node.meta["val"] = self._fake(tensor)
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return op(*args)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        # Tensors made in inference mode bypass autograd, which is what decomposes operators.
        if op._can_decompose() and autograd_would_have_decomposed(op, tensors):
            with self:
                return op.decompose(*args, **kwargs)
        if op is aten._local_scalar_dense.default and self._is_constant(args[0]):
            with torch._C._DisableTorchDispatch():
                return args[0].item()

        is_lookup, is_literal = op is aten.embedding.default, op is aten.lift_fresh.default
        operands = tree_map_only(torch.Tensor, lambda x: self.node_of(x, is_lookup), (args, kwargs))
        if not is_literal:  # Fake mode keeps a literal's value, so it needs the real one.
            args, kwargs = tree_map_only(fx.Node, lambda x: x.meta["val"], operands)
        result = op(*args, **kwargs)
        if isinstance(result, bool | int | float | torch.layout):
            return result

        node = self.graph.call_function(
            aten.lift_fresh_copy.default if is_literal else op, *operands
        )
        if isinstance(result, torch.Tensor):
            self._bind(node, result)
        elif result is not None:
            for index, part in enumerate(result):
                self._bind(self.graph.call_function(operator.getitem, (node, index)), part)
        return result

    def _is_constant(self, tensor: torch.Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and id(tensor) not in self._names

    def _bind(self, node: fx.Node, fake: torch.Tensor) -> torch.Tensor:
        self._nodes[id(fake)], node.meta["val"] = node, fake
        return fake

    def _fake(self, real: torch.Tensor) -> torch.Tensor:
        with self._fakes, torch._C.DisableTorchFunction():
            return torch.empty_strided(
                real.shape, real.stride(), dtype=real.dtype, device=real.device
            )
