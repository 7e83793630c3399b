"""What each recipe should give, as a loop over the quarter turns and without the package.

Outputs here are flat dicts of tensors, as `nests.tensors` gives them.
"""

import contextlib
import functools
import itertools

import torch
from torch import nn

from zoo.nests import call, mapped, tensors

QUARTERS = range(4)
GLOBAL_POOLS = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool3d)


def by_name(mapping):
    return {str(key): value for key, value in mapping.items()}


def layout_of(case, name):
    return case.outputs if isinstance(case.outputs, str) else by_name(case.outputs)[name]


def size_of(case, arguments):
    name, axes = next(iter(by_name(case.turns).items()))
    return tuple(tensors(arguments)[name].shape[axis] for axis in axes)


def turn_arguments(case, arguments, quarters):
    turns = by_name(case.turns)
    return mapped(lambda name, tensor: tensor.rot90(quarters, turns[name]) if name in turns else tensor, arguments)


def _turn_cells(tensor, layout, size, patch):
    if layout == "b (h w) c":
        rows, columns = size[0] // patch, size[1] // patch
        prefix, grid = tensor.split([tensor.shape[1] - rows * columns, rows * columns], 1)
        return torch.cat([prefix, grid.unflatten(1, (rows, columns)).rot90(1, (1, 2)).flatten(1, 2)], 1)
    axes = layout.split()
    assert len(axes) == tensor.ndim, f"{layout!r} does not fit {tuple(tensor.shape)}"
    return tensor.rot90(1, (axes.index("h"), axes.index("w"))) if "h" in axes else tensor


def _turn_channels(tensor, layout, size, meaning):
    """An anticlockwise quarter turn takes the point (x, y) to (y, width - x)."""
    axis = layout.split().index("c")
    width = 1 if meaning.get("unit") == "fraction" else size[1]
    old = tensor.unbind(axis)
    new = list(old)
    for x, y in meaning.get("vectors", ()):
        new[x], new[y] = old[y], -old[x]
    for x, y in meaning.get("points", ()):
        new[x], new[y] = old[y], width - old[x]
    for x0, y0, x1, y1 in meaning.get("boxes", ()):
        new[x0], new[y0], new[x1], new[y1] = old[y0], width - old[x1], old[y1], width - old[x0]
    for cycle in meaning.get("quarter_turn", ()):
        for before, after in itertools.pairwise([*cycle, cycle[0]]):
            new[after] = old[before]
    return torch.stack(new, axis)


def turn_outputs(case, outputs, quarters, size):
    """What the outputs for an image of `size` become when that image turns."""
    outputs = dict(outputs)
    for _ in range(quarters % 4):
        for name in outputs:
            layout = layout_of(case, name)
            outputs[name] = _turn_cells(outputs[name], layout, size, case.patch)
            for meaning in case.directions:
                if str(meaning.get("output", name)) == name:
                    outputs[name] = _turn_channels(outputs[name], layout, size, meaning)
        size = size[::-1]
    return outputs


def plain(case, model, arguments):
    return tensors(call(model, arguments))


def reversed_views(case, model, arguments):
    views = [turn_arguments(case, arguments, quarters) for quarters in QUARTERS]
    return [
        turn_outputs(case, plain(case, model, view), -quarters, size_of(case, view))
        for quarters, view in enumerate(views)
    ]


def vote(stack):
    """The commonest value along the first axis, and the smallest of those that tie."""
    ordered = stack.long().sort(0).values
    counts = (ordered[:, None] == ordered[None]).sum(1)
    return ordered.gather(0, counts.argmax(0, keepdim=True))[0].to(stack.dtype)


def merged(views):
    stacks = {name: torch.stack([view[name] for view in views]) for name in views[0]}
    return {name: stack.mean(0) if stack.is_floating_point() else vote(stack) for name, stack in stacks.items()}


def whole(case, model, arguments):
    """The mean of the reversed outputs."""
    return merged(reversed_views(case, model, arguments))


@contextlib.contextmanager
def _visiting(cut, model, visit):
    """Pass each value that crosses a cut through `visit`, in the order of the calls."""
    with contextlib.ExitStack() as hooks:
        for name in cut:
            module = model.get_submodule(name)
            if isinstance(module, GLOBAL_POOLS):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: visit(inputs[0])))
            else:
                hooks.enter_context(module.register_forward_hook(lambda _, inputs, output: visit(output)))
        yield


def at_cut(cut, case, model, arguments):
    """The max of the reversed maps at the cut, and then the rest of the model once."""
    seen = []
    for quarters in QUARTERS:
        seen.append([])
        with _visiting(cut, model, lambda value: seen[-1].append(value.clone())):
            call(model, turn_arguments(case, arguments, quarters))
        seen[-1] = [value.rot90(-quarters, (-2, -1)) if value.ndim > 3 else value for value in seen[-1]]
    largest = (torch.stack(values).amax(0) for values in zip(*seen, strict=True))
    with _visiting(cut, model, lambda _: next(largest)):
        return plain(case, model, arguments)


def ensembles(case):
    """Each way in which `FME()` may be right, by where it merges."""
    return {"whole": whole} | {cut: functools.partial(at_cut, cut) for cut in case.cuts}


def routed(views):
    """Every answer that a route may give, by the views that it takes: one, or several that tie."""
    choices = (choice for count in range(1, 5) for choice in itertools.combinations(QUARTERS, count))
    return {choice: merged([views[quarters] for quarters in choice]) for choice in choices}


def entropies(views):
    """(batch, views), from the first output's class scores."""
    logits = torch.stack([next(iter(view.values())) for view in views], 1).double()
    return torch.special.entr(logits.softmax(-1)).sum(-1)
