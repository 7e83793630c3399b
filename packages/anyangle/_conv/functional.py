"""Flip-rotate-pooling convolution as a function."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from anyangle._checks import check_choice, check_images
from anyangle._conv.dft import DftConv
from anyangle._conv.filters import FilterChoice, Share, shares_of
from anyangle._conv.pooled import PooledConv, channels_first, channels_last
from anyangle._conv.stacked import StackedConv
from anyangle._conv.symmetries import SYMMETRIES, Symmetry
from anyangle._tensors import in_layout_of, pair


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
    kinds = torch.tensor(listed, device=weight.device)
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
) -> Tensor:
    """Run each kind's filters as one convolution, and put the channels back in order."""
    operands = (input, weight, bias)
    if has_torch_function(operands):
        # To tensor subclasses and to the tracing of grids, this is one operation, as conv2d is.
        arguments = (*operands, stride, padding, dilation, groups)
        return handle_torch_function(pooled_conv2d, operands, *arguments, kinds=kinds, shares=shares)
    if input.ndim == 3:
        batched = input[None], weight, bias, stride, padding, dilation, groups
        return pooled_conv2d(*batched, kinds=kinds, shares=shares)[0]

    size, stride, dilation = weight.shape[-1], pair(stride), pair(dilation)
    if isinstance(padding, str):
        check_choice("padding", padding, ("same", "valid"))
        if padding == "same" and stride != (1, 1):
            raise ValueError(f"padding='same' needs a stride of 1, as in conv2d, not {stride}.")
        padding = [step * (size // 2) * (padding == "same") for step in dilation]
    above, left = pair(padding)
    _check_input(input, weight, groups, (above, left), dilation)
    dtype = _compute_dtype(input)
    pixels = F.pad(channels_last(input.to(dtype)), (0, 0, left, left, above, above)).contiguous()

    filters = len(weight)
    order = (kinds.long() * filters + torch.arange(filters, device=kinds.device)).argsort()
    parts = []
    for symmetry, share, chosen in zip(
        (None, *SYMMETRIES), shares, order.split([share.filters for share in shares]), strict=True
    ):
        if share.filters == 0:
            continue
        part_weight = weight if share.filters == filters else weight.index_select(0, chosen)
        part_pixels = pixels
        if not share.reads_all_groups:
            read = chosen[:: share.filters // share.groups] // (filters // groups)
            channels = torch.arange(pixels.shape[3], device=read.device).view(groups, -1)[read].flatten()
            part_pixels = _select_channels(pixels, channels)
        if symmetry is None:
            plain = F.conv2d(channels_first(part_pixels), part_weight, None, stride, 0, dilation, share.groups)
            parts.append(channels_last(plain))
        else:
            path = _faster_path(symmetry, weight.shape[1], share.filters // share.groups, share.groups)
            parts.append(path(symmetry, size, stride, dilation, share.groups)(part_pixels, part_weight))

    output = parts[0] if len(parts) == 1 else _select_channels(torch.cat(parts, dim=3), order.argsort())
    if bias is not None:
        output = output + bias.to(dtype)
    return in_layout_of(channels_first(output), input)


def _select_channels(pixels: Tensor, channels: Tensor) -> Tensor:
    # index_select is several times faster on a matrix.
    return pixels.flatten(0, 2).index_select(1, channels).view(*pixels.shape[:3], len(channels))


def _faster_path(symmetry: Symmetry, channels: int, filters: int, groups: int) -> type[PooledConv]:
    """The path for groups of this shape, as `benchmarks/convolution_paths.py` measures it.

    It depends on the layer alone, so an image's result never depends on its batch or the machine's load.
    """
    if symmetry.order == 2:
        is_wide = channels >= 512 and filters >= 128
    elif groups > 1:
        is_wide = channels >= 4
    else:
        is_wide = min(channels, filters) >= 32
    return DftConv if is_wide else StackedConv


def _compute_dtype(input: Tensor) -> torch.dtype:
    device = input.device.type
    is_autocast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_autocast and input.dtype != torch.float64 else input.dtype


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
