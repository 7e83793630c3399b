"""The vision models of Hugging Face's transformers."""

import dataclasses
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from torch import Tensor, nn

from anyangle._checks import listing
from anyangle._grafts import Graft
from anyangle._hosts.base import HOW_TO_OPEN, WHOLE, WRAPPER_KEY, Host, Place, backbone_advice
from anyangle._hosts.detectors.base import Detectors
from anyangle._hosts.detectors.hugging_face import HuggingFaceDetectors
from anyangle._structure import Modules, is_a, matches, outermost
from anyangle._tensors import Pair, pair

_BACKBONES = ("transformers.*.BackboneMixin",)
_DETECTORS = ("*ObjectDetection", "*DetrForSegmentation", "*ForUniversalSegmentation", "*ForInstanceSegmentation")
"""Their queries do not correspond between views."""

_POOLS_TOKENS = ("vit", "deit", "beit", "dinov2", "dinov2_with_registers", "swin", "swinv2")
"""Families whose classifier reads only the class token, or a mean of the tokens."""
_TOKENS_IN_ROWS = (*_POOLS_TOKENS, "dinov3_vit", "clip_vision_model", "siglip_vision_model", "dpt", "depth_anything")
"""Families whose tokens are the patches row by row, after any prefix. Others may shuffle or drop them."""

_LAYOUTS = {
    **dict.fromkeys(("logits", "pooler_output"), "b c|b c h w"),
    **dict.fromkeys(("feature_maps", "reshaped_hidden_states"), "b c h w"),
    "predicted_depth": "b h w",
}
_TOKEN_LAYOUTS = {
    **dict.fromkeys(("last_hidden_state", "hidden_states", "feature_maps"), "b (h w) c|b c h w"),
    "attentions": "b c (h w) (h w)",
}
_WEIGHTS_FILE = "transformers_weights"


class SavesConverted(Graft):
    """`from_pretrained` only logs keys that it does not know. It does stop at a weights file of an unknown kind."""

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        # The record names layers as the model does, so the keys have to as well.
        super().save_pretrained(save_directory, *args, **kwargs | {"save_original_format": False})  # type: ignore[misc]
        if self.should_save_on_this_rank(args[0] if args else kwargs.get("is_main_process", True)):  # type: ignore[operator]
            _mark(Path(save_directory), self)

    def _upload_modified_files(self, working_dir: str | Path, *args: Any, **kwargs: Any) -> Any:
        _mark(Path(working_dir), self)
        return super()._upload_modified_files(working_dir, *args, **kwargs)  # type: ignore[misc]


def _mark(folder: Path, model: nn.Module) -> None:
    if (path := folder / "config.json").is_file():
        config = json.loads(path.read_text(encoding="utf-8")) | {_WEIGHTS_FILE: HOW_TO_OPEN}
        config |= {WRAPPER_KEY: wrapper.to_dict()} if (wrapper := getattr(model, WRAPPER_KEY, None)) else {}
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


class HuggingFace(Host):
    classes = ("transformers.modeling_utils.PreTrainedModel",)
    packages = ("transformers.*",)
    input_layouts = {"pixel_mask": "padding"}  # noqa: RUF012

    def detectors(self, module: nn.Module) -> Detectors | None:
        return HuggingFaceDetectors() if self.owns(module) and is_a(module, _DETECTORS) else None

    def detector_advice(self, module: nn.Module) -> str | None:
        if self.detectors(module) is None:
            return None
        return backbone_advice(".".join(["model", *(self.backbones(module) or ["backbone"])[:1]]))

    def backbones(self, model: nn.Module) -> list[str] | None:
        names = (
            name for name, _ in model.named_modules() if matches(name, ("backbone", "*.backbone", "*module.encoder"))
        )
        return outermost(names) or None

    def gives_features(self, model: Any) -> bool:
        return is_a(model, _BACKBONES) or (model.base_model is model and "For" not in type(model).__name__)

    def align(self, model: nn.Module) -> str:
        return "centre" if is_a(model, _BACKBONES) else "none"

    def end(self, modules: Modules) -> Place | None:
        return WHOLE if is_a(modules[""], _BACKBONES) else None

    def end_without_pool(self, modules: Modules) -> Place | None:
        model: Any = modules[""]
        if sum(isinstance(module, nn.Conv2d) for module in modules.values()) < 2:
            return None
        # A classifier may compute its loss, which must see the merged features.
        return Place("after", model.base_model_prefix) if _is_classifier(model) else WHOLE

    def known_place(self, modules: Modules, suggested: Place | None) -> Place | None:
        model: Any = modules[""]
        if is_a(model, _BACKBONES) or (model.config.model_type in _TOKENS_IN_ROWS and self.gives_features(model)):
            return WHOLE
        if model.config.model_type in _POOLS_TOKENS and _is_classifier(model):
            return Place(on=model.base_model_prefix)
        return None

    def layouts(self, model: Any) -> Mapping[str, str]:
        known = _LAYOUTS | _TOKEN_LAYOUTS if self.has_tokens(model, has_pool=False) else _LAYOUTS
        returned = inspect.signature(model.forward).return_annotation
        kinds = [kind for kind in (returned, *get_args(returned)) if dataclasses.is_dataclass(kind)]
        names = [field.name for kind in kinds for field in dataclasses.fields(kind)]
        if "last_hidden_state" in names[:1] and "last_hidden_state" in known:  # For `return_dict=False`.
            known, names = known | {"0": known["last_hidden_state"]}, [*names, "0"]
        return {name: layout for name, layout in known.items() if name in names or not names}

    def has_tokens(self, model: Any, has_pool: bool) -> bool:
        return model.config.model_type in _TOKENS_IN_ROWS

    def input_size(self, model: Any) -> Pair | None:
        return pair(size) if (size := getattr(model.config, "image_size", None)) else None

    def loss_cut(self, model: nn.Module) -> str | None:
        if "labels" not in inspect.signature(model.forward).parameters:
            return None
        return [name for name, child in model.named_children() if list(child.parameters())][-1]

    def model_grafts(self, model: nn.Module) -> list[type[Graft]]:
        return [SavesConverted] if self.owns(model) else []

    def open_folder(self, folder: Path, config: dict[str, Any]) -> tuple[nn.Module, dict[str, Tensor]] | None:
        if "architectures" not in config:
            return None
        import transformers
        from safetensors.torch import load_file

        if (kind := getattr(transformers, config["architectures"][0], None)) is None:
            raise ValueError(
                f"transformers has no {config['architectures'][0]}. Build that model from its config, and call "
                "restore_model(model, state_dict)."
            )
        index = folder / "model.safetensors.index.json"
        shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values() if index.is_file() else ()
        saved = {k: v for name in {*shards} or ["model.safetensors"] for k, v in load_file(folder / name).items()}
        ours = {key: saved.pop(key) for key in list(saved) if ".anyangle_" in f".{key}"}
        plain_config = kind.config_class.from_dict(
            {key: value for key, value in config.items() if key != _WEIGHTS_FILE and not key.startswith("_anyangle")}
        )
        model, report = kind.from_pretrained(None, config=plain_config, state_dict=saved, output_loading_info=True)
        if misfits := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise RuntimeError(f"The weights in {folder} do not fit its config: see {listing(misfits)}.")
        return model, model.state_dict() | ours


def _is_classifier(model: nn.Module) -> bool:
    return type(model).__name__.endswith("ForImageClassification")
