"""The names of a run's classes and keypoints, which its config keeps so that it needs no data set to give them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.detection_utils import create_keypoint_hflip_indices

from anyangle_detectron2._data.coco import keep_classes, register_dataset

NAME_LISTS = ("thing_classes", "stuff_classes", "keypoint_names")
"""As in Detectron2's metadata."""


def settle_labels(datasets: Sequence[str], trained: Mapping[str, Any], counts: Collection[int]) -> dict[str, list[Any]]:
    """Register the data sets, and give the names that they agree on, and each keypoint's index in a mirror.

    Args:
        trained: An earlier result, if the model has learnt those names already.
        counts: The numbers of classes that the config gives its heads.
    """
    sets = [MetadataCatalog.get(register_dataset(name)) for name in datasets]
    # A category that groups others is still a class if any set has objects of it, or the model has an output for it.
    classes = Counter(trained.get("thing_classes", ()))
    for listed in (each.get("categories", ()) for each in sets):
        has_all = not trained.get("thing_classes") and len(listed) in counts
        classes |= Counter(name for name, is_group in listed if has_all or not is_group)
    for name in datasets:
        keep_classes(name, classes)

    labels: dict[str, list[Any]] = {}
    for field in NAME_LISTS:
        found = {name: list(value) for name in datasets if (value := MetadataCatalog.get(name).get(field))}
        if len(set(map(tuple, found.values()))) > 1 and field != "stuff_classes":
            raise ValueError(f"The data sets differ in their {field}, in the order of their ids: {found}.")
        labels[field] = list(trained.get(field) or next(iter(found.values()), ()))
        if trained.get(field) and found and labels[field] not in found.values():
            raise ValueError(
                f"The model was trained with the {field} {labels[field]}, and the data has {found}. "
                "If they were only renamed, rename them in the run's config.yaml too."
            )
    mirrored = [name for name in datasets if MetadataCatalog.get(name).get("keypoint_flip_map") is not None]
    flip = create_keypoint_hflip_indices(mirrored[0]) if mirrored else trained.get("keypoint_flip", ())
    return {**labels, "keypoint_flip": list(flip)}


def publish_labels(datasets: Sequence[str], labels: Mapping[str, Any]) -> None:
    """Give sets that are not registered their names, where `DefaultPredictor.metadata` and `Visualizer` look."""
    for name in datasets:
        if name not in DatasetCatalog:
            metadata = MetadataCatalog.get(name)
            metadata.set(**{key: list(labels[key]) for key in NAME_LISTS if labels[key] and not metadata.get(key)})
