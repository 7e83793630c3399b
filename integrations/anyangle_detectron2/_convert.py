"""The core's recipes, each applied to its part of a detector."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from detectron2.modeling.roi_heads import FastRCNNConvFCHead, FastRCNNOutputLayers
from torch import nn
from torch.utils._pytree import tree_map

from anyangle import Recipe, Route, SDropout, convert_model
from anyangle.extend import (
    MOST_SPLITS,
    RECORD_KEY,
    Graft,
    bottom_up_networks,
    graft,
    kind_of,
    listing,
    mean_of,
    record_differences,
)


def convert_detector[Model: nn.Module](
    model: Model, *given: Recipe, recipes: Sequence[Mapping[str, Any]] = ()
) -> Model:
    """Convert a Detectron2 model or backbone in place, and return it. On an error, it stays as it was.

    `FME` and `FRPC` go to the bottom-up network, and name its layers as it does. `SDropout(p)` adds split dropout
    after each fully connected layer of the box head. No key is renamed.

    Args:
        recipes: Recipes as `to_dict` gives them, for a LazyConfig, which holds only keywords and plain data.
    """
    given += tuple(map(Recipe.from_dict, recipes))
    if not given:
        raise ValueError("convert_detector needs a recipe, as in convert_detector(model, FME()).")
    if any(isinstance(recipe, Route) for recipe in given):
        raise ValueError("A Route turns the whole detector's input. Pass it to wrap_detector.")
    if any(getattr(recipe, "directions", ()) for recipe in given):
        raise ValueError("directions describes a model's outputs, and here FME merges only the backbone's features.")
    dropouts = [recipe for recipe in given if isinstance(recipe, SDropout)]
    others = [recipe for recipe in given if kind_of(recipe) is not SDropout]
    heads = _box_heads(model, dropouts) if dropouts else []
    if others:
        convert_model(bottom_up(model), *others)
    for head in heads:
        _add_dropouts(head)
        convert_model(head, replace(dropouts[0], layers="fc_drop*"))
    for module in model.modules() if heads else ():
        if isinstance(module, FastRCNNOutputLayers):
            graft(module, AveragesBoxes, None)
    return check_records_on_load(model)


def bottom_up(model: nn.Module) -> nn.Module:
    names = bottom_up_networks(model)
    if len(names) != 1:
        raise ValueError(
            f"Expected one Detectron2 Backbone in this {type(model).__name__}, and found {listing(names)}. "
            "Call anyangle.convert_model on each network that is to change."
        )
    return model.get_submodule(names[0])


def _box_heads(model: nn.Module, recipes: list[SDropout]) -> list[Any]:
    if len(recipes) > 1 or recipes[0].p is None or recipes[0].layers is not None:
        raise ValueError(f"The box head has no dropout of its own. Give one SDropout(p) with no layers, not {recipes}.")
    heads = [module for module in model.modules() if isinstance(module, FastRCNNConvFCHead) and module.fcs]
    if not heads:
        raise ValueError(
            f"Split dropout needs a box head with fully connected layers, and this {type(model).__name__} has none."
        )
    if (most := max(len(head.fcs) for head in heads)) > MOST_SPLITS:
        raise ValueError(f"The box head has {most} fully connected layers, and split dropout's limit is {MOST_SPLITS}.")
    return heads


def _add_dropouts(head: nn.Sequential) -> None:
    layers = dict(head._modules)
    head._modules.clear()
    for name, layer in layers.items():
        head.add_module(name, layer)
        if name.startswith("fc_relu"):
            dropout = name.replace("relu", "drop")
            head.add_module(dropout, layers.get(dropout, nn.Dropout(0.0).train(head.training)))


class AveragesBoxes(Graft):
    """Predicted boxes become the proposals of later heads, which must be the same in all branches of the dropout."""

    def predict_boxes(self, predictions: Any, proposals: Any) -> Any:
        return super().predict_boxes(tree_map(mean_of, predictions), proposals)  # type: ignore[misc]

    def predict_boxes_for_gt_classes(self, predictions: Any, proposals: Any) -> Any:
        return super().predict_boxes_for_gt_classes(tree_map(mean_of, predictions), proposals)  # type: ignore[misc]


def check_records_on_load[Model: nn.Module](model: Model) -> Model:
    """Detectron2's checkpointer only logs a key that the model lacks, so a plain model would ignore a record."""
    if not any(getattr(hook, "hook", None) is _check_records for hook in model._load_state_dict_pre_hooks.values()):
        model.register_load_state_dict_pre_hook(_check_records)
    return model


def _check_records(model: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    modules = dict(model.named_modules())
    for key, tensor in state_dict.items():
        if key.startswith(prefix) and key.endswith(RECORD_KEY):
            name = key.removeprefix(prefix).rpartition(".")[0]
            if found := record_differences(modules.get(name), tensor):
                raise RuntimeError(
                    f"The checkpoint's {key!r} disagrees with the config: {'; '.join(found)}. "
                    "Set MODEL.ANYANGLE as it was in training."
                )
