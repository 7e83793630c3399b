"""A tensor that stands for one value in each branch of split dropout.

The paper trains on the mean of the branches' losses. The loss is the user's own code, so the branches travel
through it side by side, and meet only where a value is differentiated or leaves torch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

_LEAVING = {
    Tensor.item,
    Tensor.tolist,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.__float__,
    Tensor.__int__,
    Tensor.__bool__,
    Tensor.__complex__,
    Tensor.__index__,
    Tensor.__format__,
    Tensor.__repr__,
    Tensor.__reduce_ex__,
    Tensor.backward,
    torch.autograd.backward,
}
_ASKING_SIZE = {Tensor.size, Tensor.shape.__get__, Tensor.__len__, Tensor.numel, torch.numel}  # type: ignore[attr-defined]
_IN_PLACE_OPERATORS = {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}


class Branches(Tensor):
    """Has the shape of one branch, and applies every torch operation to all of them.

    Its own storage holds their mean, for code that reads tensors from C++.
    """

    _branches: tuple[Tensor, ...]
    _node: object
    """The autograd node that the tensor was made with."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return mean_of(self).__deepcopy__(memo)


def join(values: Sequence[Tensor]) -> Tensor:
    """One tensor that stands for all of `values`."""
    with torch._C.DisableTorchFunctionSubclass():
        return _carry(_Join.apply(*values), values)


def branches_of(tensor: Tensor) -> tuple[Tensor, ...]:
    if not isinstance(tensor, Branches):
        return (tensor,)
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.grad_fn is not tensor._node:
            # A custom autograd Function, such as DDP's, has adopted the tensor without our seeing it.
            _check_saved_output(tensor)
            with torch.enable_grad():
                _carry(tensor, _ThroughFunction.apply(tensor, *(value.detach() for value in tensor._branches)))
    return tensor._branches


def _check_saved_output(tensor: Branches) -> None:
    """Autograd rebuilds a saved output as a plain tensor, which would hold the mean of the branches."""
    for saved in getattr(tensor.grad_fn, "saved_tensors", ()):
        if type(saved) is Tensor and saved.grad_fn is tensor.grad_fn:
            raise RuntimeError(
                f"Split dropout cannot follow its branches through {type(tensor.grad_fn).__name__}, a custom "
                "autograd Function that saves its output. Save its input instead, or use torch operations."
            )


def _carry(tensor: Any, values: Sequence[Tensor]) -> Tensor:
    tensor.__class__ = Branches
    tensor._branches, tensor._node = tuple(values), tensor.grad_fn
    return tensor


def _is_ragged(values: Sequence[Tensor]) -> bool:
    return any(value.shape != values[0].shape for value in values)


def _mean(values: Sequence[Tensor]) -> Tensor:
    # A mean of class labels, masks or selections of different lengths means nothing: one branch stands in.
    if _is_ragged(values) or not (values[0].is_floating_point() or values[0].is_complex()):
        return values[0].clone()
    return torch.stack(list(values)).mean(0)


def mean_of(leaf: Any) -> Any:
    with torch.enable_grad():  # `backward` may be called under `no_grad`.
        return _mean(branches_of(leaf)) if isinstance(leaf, Branches) else leaf


@torch._disable_dynamo
def _dispatch(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if func is torch.autograd.grad:
        return _grad(*args, **kwargs)
    if func in _LEAVING:
        return func(*tree_map(mean_of, args), **tree_map(mean_of, kwargs))

    leaves, structure = tree_flatten((args, kwargs))
    columns = [branches_of(leaf) if isinstance(leaf, Branches) else (leaf,) for leaf in leaves]
    count = max(map(len, columns))
    if count == 1:  # The tensor came in something that is no list, tuple or dict.
        raise TypeError(f"Split dropout cannot follow its branches into {func}. Pass tensors in a list.")
    if func is F.linear and args and all(len(column) == 1 for column in columns[1:]) and not _is_ragged(columns[0]):
        # A wide layer's time goes into reading its weights and writing their gradient, so do that once.
        return join([value.clone() for value in func(torch.stack(columns[0]), *args[1:], **kwargs)])
    target = _written_to(func, args, kwargs)
    if target is not None:
        place = next(index for index, leaf in enumerate(leaves) if leaf is target)
        if len(columns[place]) < count:
            columns[place] = tuple(columns[place][i % len(columns[place])].clone() for i in range(count))

    results = []
    for branch in range(count):
        # A split appends to the branch number, so a shallower tensor lines up with its descendants.
        own_args, own_kwargs = tree_unflatten([column[branch % len(column)] for column in columns], structure)
        results.append(func(*own_args, **own_kwargs))

    if target is not None:
        _write_back(target, columns[place])
        return None if results[0] is None else target
    # Metrics count labels, and the first branch serves them. A loss would get a wrong gradient.
    if func in _ASKING_SIZE and columns[0][0].requires_grad and any(result != results[0] for result in results):
        raise RuntimeError(
            f"This tensor's size differs between the branches of split dropout ({results}). "
            "Count with a tensor operation, such as mask.sum(), or use mean()."
        )
    if isinstance(results[0], torch.Size):
        return results[0]
    return tree_map(lambda *values: join(values) if isinstance(values[0], Tensor) else values[0], *results)


def _written_to(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    name = getattr(func, "__name__", "")
    is_in_place = (
        name in _IN_PLACE_OPERATORS
        or name == "__setitem__"
        or (name.endswith("_") and not name.endswith("__"))
        or kwargs.get("inplace")
    )
    target = args[0] if is_in_place and args else kwargs.get("out")
    return target if isinstance(target, Tensor) else None


def _write_back(target: Tensor, values: Sequence[Tensor]) -> None:
    """Finish an in-place operation. A plain tensor, such as a running total, takes on the branches."""
    with torch._C.DisableTorchFunctionSubclass():
        is_parameter = target.is_leaf and target.requires_grad
        if isinstance(target, Branches) or not (is_parameter or type(target) is not Tensor or target._is_view()):
            with torch.enable_grad():
                joined = _Join.apply(*values)
                _carry(target.detach_().resize_as_(joined).copy_(joined), values)
        elif torch.is_grad_enabled() and any(value.requires_grad for value in values):
            raise RuntimeError(
                "Split dropout cannot write its branches into a view of another tensor. "
                "Assign by index, as in `whole[i] = value`, or use torch.stack."
            )
        else:
            target.copy_(_mean(values))


def _grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
    """`autograd.grad` of the mean. For an input that has branches, it is the sum over them."""
    groups = [branches_of(tensor) for tensor in inputs]
    flat = [value for group in groups for value in group]
    grads = iter(
        torch.autograd.grad(tree_map(mean_of, outputs), flat, *tree_map(mean_of, args), **tree_map(mean_of, kwargs))
    )
    parts = [[grad for grad in (next(grads) for _ in group) if grad is not None] for group in groups]
    return tuple(sum(part[1:], part[0]) if part else None for part in parts)


class _Join(torch.autograd.Function):
    """Links a carrier to its branches in the graph, where DDP looks for the parameters in use."""

    @staticmethod
    def forward(ctx: Any, *values: Tensor) -> Tensor:
        return _mean(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        if not isinstance(grad, Branches):
            # Going on would train on the mean of the logits, which cancels the dropout.
            raise RuntimeError(
                "The output of split dropout went through code that cannot follow its branches, such as "
                "DataParallel or a C++ extension. Use DistributedDataParallel, or a plain Python function."
            )
        values = branches_of(grad)
        return tuple(value / len(values) for value in values)


class _ThroughFunction(torch.autograd.Function):
    """Hands the branches' gradients to a custom Function's backward as one tensor with branches."""

    @staticmethod
    def forward(ctx: Any, carrier: Branches, *values: Tensor) -> tuple[Tensor, ...]:
        return tuple(value.clone() for value in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled so that the mean, which is what a parameter of that Function receives, is the sum.
        return join([grad * len(grads) for grad in grads]), *[None] * len(grads)
