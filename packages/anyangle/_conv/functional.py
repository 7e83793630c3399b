"""Flip-rotate-pooling convolution as a function."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from anyangle._checks import check_choice, check_images
from anyangle._conv import operators
from anyangle._conv.dft import DftConv
from anyangle._conv.filters import FilterChoice, Share, shares_of
from anyangle._conv.kept import KeptBanks
from anyangle._conv.parts import Layer, Part, PoolVariants
from anyangle._conv.plain import PlainConv
from anyangle._conv.pooled import channels_first
from anyangle._conv.stacked import StackedConv
from anyangle._conv.symmetries import SYMMETRIES, Symmetry
from anyangle._tensors import constant, in_layout_of, is_autocast, is_traced, pair


def kernel_problem(kernel_size: Sequence[int]) -> str | None:
    """Why a kernel cannot be turned, if it cannot."""
    rows, columns = kernel_size
    if rows == columns and rows % 2 == 1 and rows >= 3:
        return None
    return f"its kernel is {rows}×{columns}, and only odd square kernels of 3×3 or more can turn"


def frpc_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    rotate: float = 0.25,
    flip: float = 0.25,
    kinds: Sequence[int] | Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.conv2d`, where some filters give their largest response over turns or flips.

    Args:
        rotate: The fraction of filters, from the first on, that pool over eight turns of 45 degrees.
        flip: The fraction, after those, that pool with their mirror image: half left-right, half up-down.
        kinds: Instead of the fractions, each filter's kind: 0 plain, 1 rotate, 2 flip left-right,
            3 flip up-down.
    """
    if weight.ndim != 4 or groups < 1 or len(weight) % groups:
        raise ValueError(
            f"Expected a weight of shape (filters, channels / groups, k, k) whose filters divide into "
            f"groups={groups}, not {tuple(weight.shape)}."
        )
    if problem := kernel_problem(weight.shape[2:]):
        raise ValueError(f"Cannot pool over this weight: {problem}.")
    if kinds is None:
        kinds = FilterChoice(rotate, flip).first_kinds(len(weight), groups)
    listed = kinds.tolist() if isinstance(kinds, Tensor) else list(kinds)
    if len(listed) != len(weight):
        raise ValueError(f"kinds has {len(listed)} entries, but the weight has {len(weight)} filters.")
    shares = shares_of(listed, groups)
    kinds = constant(list, tuple(listed), torch.uint8, weight.device)
    return pooled_conv2d(input, weight, bias, stride, padding, dilation, groups, kinds=kinds, shares=shares)


def pooled_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    kinds: Tensor,
    shares: tuple[Share, ...],
    kept: KeptBanks | None = None,
) -> Tensor:
    """Run each kind's filters as one convolution, and put the channels back in order."""
    operands = (input, weight, bias)
    if has_torch_function(operands):
        # To tensor subclasses and to the tracing of grids, this is one operation, as conv2d is.
        arguments = (*operands, stride, padding, dilation, groups)
        return handle_torch_function(pooled_conv2d, operands, *arguments, kinds=kinds, shares=shares, kept=kept)
    if input.ndim == 3:
        batched = input[None], weight, bias, stride, padding, dilation, groups
        return pooled_conv2d(*batched, kinds=kinds, shares=shares, kept=kept)[0]

    size, stride, dilation = int(weight.shape[-1]), pair(stride), pair(dilation)
    if isinstance(padding, str):
        check_choice("padding", padding, ("same", "valid"))
        if padding == "same" and stride != (1, 1):
            raise ValueError(f"padding='same' needs a stride of 1, as in conv2d, not {stride}.")
        padding = [step * (size // 2) * (padding == "same") for step in dilation]
    above, left = pair(padding)
    _check_input(input, weight, groups, (above, left), dilation)
    dtype = _compute_dtype(input)
    is_half = dtype.itemsize == 2 and not is_traced()
    parts = []
    for symmetry, share in zip((None, *SYMMETRIES), shares, strict=True):
        if share.filters == 0:
            continue
        if symmetry is None:
            parts.append(Part(share, PlainConv(size, stride, dilation, share.groups)))
        else:
            path = _faster_path(symmetry, weight.shape[1], share.filters // share.groups, share.groups, is_half)
            parts.append(Part(share, path(size, stride, dilation, share.groups, symmetry)))
    layer = Layer(parts, (above, left), groups, dtype)
    given = input
    if operators.suits(layer, input):
        input, layer = channels_first(layer.padded(input)), operators.OperatorLayer(parts, (0, 0), groups, layer.dtype)

    if torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad):
        if kept is not None:
            kept.clear()
        output = PoolVariants.apply(input, weight, kinds, layer)[0]
    else:
        output = layer.run(input, weight, kinds, find_winners=False, kept=kept)[0]
    output = output if input is given else in_layout_of(output, given)
    return output if bias is None else output + bias.to(layer.dtype)[:, None, None]


def _faster_path(
    symmetry: Symmetry, channels: int, filters: int, groups: int, is_half: bool
) -> type[DftConv | StackedConv]:
    """The path for groups of this shape, as `benchmarks/speed/paths.py` measures it.

    It ignores the input's size, so an image's result never depends on its batch or the machine's load.
    """
    if symmetry.order == 2:
        is_wide = channels >= 64 and filters >= 28
    elif is_half:  # The mixing is then several times faster, and the transforms, unless fused, are not.
        is_wide = channels * filters >= 128 * 128
    elif groups > 1:
        is_wide = channels >= 4
    else:
        is_wide = channels >= 32 and filters >= 16
    return DftConv if is_wide else StackedConv


def _compute_dtype(input: Tensor) -> torch.dtype:
    is_cast = is_autocast(input) and input.dtype != torch.float64
    return torch.get_autocast_dtype(input.device.type) if is_cast else input.dtype


def _check_input(input: Tensor, weight: Tensor, groups: int, padding: Sequence[int], dilation: Sequence[int]) -> None:
    check_images(input)
    if input.shape[1] != weight.shape[1] * groups:
        raise ValueError(
            f"A weight of shape {tuple(weight.shape)} with groups={groups} takes "
            f"{weight.shape[1] * groups} channels, but the input has shape {tuple(input.shape)}."
        )
    if _compute_dtype(input) != _compute_dtype(weight):
        raise TypeError(f"The input is {input.dtype}, but the weight is {weight.dtype}.")
    for axis in (0, 1):
        if input.shape[2 + axis] + 2 * padding[axis] <= dilation[axis] * (weight.shape[-1] - 1):
            raise ValueError(
                f"An input of shape {tuple(input.shape)} with padding {tuple(padding)} is smaller than "
                f"a kernel of size {weight.shape[-1]} with dilation {tuple(dilation)}."
            )
