"""Check the smallest member of every timm family, and write the support table: `python -m tools.families`.

`--names` instead checks, without weights, that every registered name agrees with `convert_model`.
"""

import argparse
import collections
import contextlib
import copy
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models._hub import save_for_hf
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import anyangle_timm  # noqa: F401
from anyangle import FME, FRPC, convert_model
from benchmarks.tables import read_table, write_table

PAGE = Path(__file__).parents[1] / "docs" / "families.md"
SMALL_SIDES = (96, 128)
MOST_PARAMETERS = 60e6
TOLERANCE = 1e-4
"""Relative to the largest value."""


class Unsupported(Exception):
    """The plain model cannot do this either."""


class WithoutInitialising(TorchFunctionMode):
    """For models that are loaded next. Drawing their weights is slow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith(("uniform_", "normal_", "erfinv_")):
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return func(*args, **(kwargs or {}))


def families() -> dict[str, list[str]]:
    by_module = collections.defaultdict(list)
    for name in timm.list_models():
        package, _, module = timm.model_entrypoint(name).__module__.rpartition(".")
        if package == "timm.models":
            by_module[module].append(name)
    return dict(sorted(by_module.items()))


def skeleton(name: str, **options: Any) -> nn.Module:
    with torch.device("meta"):
        return timm.create_model(name, **options)


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def smallest(names: list[str]) -> str:
    modest = [name for name in names if not re.search("large|huge|giant|gigantic|so[0-9]|_clip_|siglip", name)]
    return min(modest or names, key=lambda name: parameter_count(skeleton(name)))


def change(actual: Any, expected: Any) -> float:
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    return max(((own - other).abs().max() / other.abs().max()).item() for own, other in pairs)


def assert_same(actual: Any, expected: Any) -> None:
    assert (found := change(actual, expected)) < TOLERANCE, f"differs by {found:.1e}"


def turn(images: Tensor, axes: tuple[int, int] = (2, 3)) -> Tensor:
    return images.rot90(1, axes)


@torch.no_grad()
def enliven(model: nn.Module, images: Tensor) -> nn.Module:
    """Fresh models start with zeroed norms, scales and heads, under which even a wrong ensemble would agree."""
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-3:
            parameter.normal_(std=0.2 if parameter.squeeze().ndim < 2 else parameter[0].numel() ** -0.5)
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    if norms:
        for norm in norms:
            norm.momentum = 1.0
        model.train()(images)
        for norm in norms:
            norm.running_var.clamp_(min=norm.running_var.mean())  # So few images give some channels no variance.
    return model.eval()


def _stride(model: nn.Module) -> int:
    return max((level["reduction"] for level in getattr(model, "feature_info", ())), default=1)


class Member:
    """One architecture, at the smallest size that it takes. Huge ones keep three of their blocks."""

    def __init__(self, name: str) -> None:
        self.name, self.options = name, {}
        whole = skeleton(name)
        if parameter_count(whole) > MOST_PARAMETERS:
            with contextlib.suppress(TypeError):
                is_smaller = parameter_count(skeleton(name, depth=3)) < parameter_count(whole)
                self.options = {"depth": 3} if is_smaller else {}
        self.images = self._smallest_input(whole.pretrained_cfg["input_size"][1], _stride(whole))
        self.plain = enliven(self.create(""), self.images)

    def _smallest_input(self, own_side: int, stride: int) -> Tensor:
        # A map of one cell would be its own turn.
        for side in (side for side in (*SMALL_SIDES, 224, own_side) if side >= 2 * stride):
            for sized in ({"img_size": side}, {}):
                try:
                    skeleton(self.name, **self.options, **sized).eval()(torch.empty(2, 3, side, side, device="meta"))
                except (AssertionError, RuntimeError, TypeError, ValueError, ZeroDivisionError):
                    continue
                self.options |= sized
                return self._scene(side)
        return self._scene(own_side)

    @staticmethod
    def _scene(side: int) -> Tensor:
        """Noise alone looks much the same from every side."""
        return torch.randn(2, 3, side, side) + nn.functional.interpolate(2 * torch.randn(2, 3, 4, 4), side)

    def create(self, suffix: str, **options: Any) -> nn.Module:
        return timm.create_model(self.name + suffix, **self.options, **options).eval()

    def loaded(self, suffix: str, plain: nn.Module | None = None, **options: Any) -> nn.Module:
        with WithoutInitialising():
            model = self.create(suffix, **options)
        model.load_state_dict((plain or self.plain).state_dict())
        return model

    @torch.no_grad()
    def check_ensemble(self) -> None:
        """Plain weights load, the name agrees with `convert_model`, and logits and embeddings are invariant."""
        model, images = self.loaded("_fme"), self.images[:1]
        logits = model(images)
        assert_same(convert_model(copy.deepcopy(self.plain), FME())(images), logits)
        if logits.ndim != 2:  # An encoder.
            return assert_same(turn_output(model(turn(images)), -1), turn_output(logits, 0))
        assert change(self.plain(turn(images)), self.plain(images)) > 3 * TOLERANCE, "the plain model is too dull"
        assert_same(model(turn(images)), logits)
        model.reset_classifier(0)
        return assert_same(model(turn(images)), model(images))

    @torch.no_grad()
    def check_features(self) -> None:
        try:
            plain = enliven(self.create("", features_only=True), self.images)
            plain(self.images[:1])
        except (RuntimeError, TypeError, AttributeError, AssertionError) as error:
            raise Unsupported from error
        model, images = self.loaded("_fme", plain, features_only=True), self.images[:1]
        maps = model(images)
        assert [each.shape for each in maps] == [each.shape for each in plain(images)]
        axes = (1, 2) if getattr(plain, "output_fmt", None) == "NHWC" else (2, 3)
        assert [each.shape[6 - sum(axes)] for each in maps] == plain.feature_info.channels(), "unknown layout"
        assert_same(model(turn(images)), [turn(each, axes) for each in maps])

    @torch.no_grad()
    def check_intermediates(self) -> None:
        images = self.images[:1]
        try:
            self.plain.forward_intermediates(images)
        except (RuntimeError, AttributeError, NotImplementedError) as error:
            raise Unsupported from error
        model = self.loaded("_fme")
        maps = model.forward_intermediates(images)[1]
        assert_same(model.forward_intermediates(turn(images), intermediates_only=True), list(map(turn, maps)))

    def check_training(self, suffix: str = "_fme") -> None:
        """Gradients reach what they reach in the plain model, and the result reopens from a folder."""

        def reached(model: nn.Module) -> set[str]:
            sum(output.square().mean() for output in tree_leaves(model.train()(self.images))).backward()
            grads = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
            assert all(grad.isfinite().all() for grad in grads.values())
            return set(grads)

        model = self.loaded(suffix)
        assert reached(model) == reached(copy.deepcopy(self.plain))
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            save_for_hf(model, folder, model_args=self.options, safe_serialization=True)
            with WithoutInitialising():
                reopened = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
            assert_same(reopened(self.images[:1]), model.eval()(self.images[:1]))

    def check_pooling(self) -> None:
        if not timm.is_model(f"{self.name}_frpc"):
            raise Unsupported
        with torch.no_grad():
            logits = self.loaded("_frpc")(self.images[:1])
            assert_same(convert_model(copy.deepcopy(self.plain), FRPC())(self.images[:1]), logits)
            assert not torch.equal(logits, self.plain(self.images[:1])), "the pooled layers never ran"
        self.check_training("_frpc")

    def checks(self) -> dict[str, Callable[[], None]]:
        return {
            "invariant": self.check_ensemble,
            "`features_only`": self.check_features,
            "intermediates": self.check_intermediates,
            "trains and reloads": self.check_training,
            "`_frpc`": self.check_pooling,
        }


def turn_output(output: Tensor, quarters: int) -> Tensor:
    """An encoder's map, or its square grid of tokens."""
    if output.ndim == 3:
        output = output.mT.unflatten(2, (round(output.shape[1] ** 0.5), -1))
    return output.rot90(quarters, (2, 3))


def outcome(check: Callable[[], None]) -> str:
    try:
        check()
    except Unsupported:
        return "none"
    except Exception as error:
        is_refusal = isinstance(error, ValueError) and str(error).startswith(
            ("FME", "FRPC", "The ensemble", "The output")
        )
        return (
            f"{'refused' if is_refusal else '**failed**'}: {str(error).splitlines()[0] if str(error) else repr(error)}"
        )
    return "yes"


def row(family: str, name: str) -> dict[str, str]:
    torch.manual_seed(0)
    member = Member(name)
    tested = f"`{name}`{', 3 blocks' * ('depth' in member.options)}, {member.images.shape[-1]} px"
    return {"family": family, "member": tested} | {title: outcome(check) for title, check in member.checks().items()}


def disagreements(name: str) -> list[str]:
    def converts(recipe: FME | FRPC) -> bool:
        try:
            convert_model(model, recipe)
        except ValueError:
            return False
        return True

    model = skeleton(name)
    recipes = {"_fme": FME(), "_frpc": FRPC()}
    return [name + suffix for suffix, recipe in recipes.items() if converts(recipe) != timm.is_model(name + suffix)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.families", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="FAMILY", help="Check these, and keep the table's other rows.")
    parser.add_argument("--names", action="store_true")
    options = parser.parse_args()
    chosen = {family: families()[family] for family in options.only} or families()
    if options.names:
        wrong = [found for names in chosen.values() for name in names for found in disagreements(name)]
        sys.exit(f"These names and convert_model disagree: {wrong}" if wrong else 0)
    rows = {cells[0]: cells for cells in read_table(PAGE, "families")[1:]} if options.only else {}
    for family, names in chosen.items():
        cells = row(family, smallest(names))
        rows[family] = list(cells.values())
        print(" | ".join(rows[family]), flush=True)
        write_table(PAGE, "families", [list(cells), *sorted(rows.values())])
    sys.exit(any("**failed**" in cell for cells in rows.values() for cell in cells))


if __name__ == "__main__":
    main()
