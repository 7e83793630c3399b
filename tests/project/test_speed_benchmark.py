"""The speed benchmark's parts, on tiny inputs. Nothing here asserts a time."""

import subprocess
import sys

import torch

from benchmarks import device
from benchmarks.speed import __main__ as speed
from benchmarks.speed import layers, paths
from benchmarks.speed.measure import Bench
from benchmarks.tables import ratio, read_table, write_table

BENCH = Bench(torch.device("cpu"), torch.float32, seconds=0)


def test_the_layer_table_counts_the_floors_operations(monkeypatch):
    shapes = [layers.Shape(1, 32, 32, 5), layers.Shape(1, 64, 256, 4, is_frpc=True), layers.Shape(1, 4, 4, 5, groups=4)]
    monkeypatch.setattr(layers, "SHAPES", shapes)
    header, *rows = layers.eager(BENCH)
    assert [row[1] for row in rows] == ["1.33×", "1.08×", "8.00×"]
    assert {len(row) for row in rows} == {len(header)}


def test_the_path_table_names_each_choice(monkeypatch):
    monkeypatch.setattr(paths, "SHAPES", [(32, 16, 1, 3, 4)])
    _, row = paths.table(BENCH)
    assert (row[3], row[6]) == ("DftConv", "StackedConv")


def test_peak_memory_counts_what_is_alive_at_once():
    assert BENCH.peak_bytes(lambda: [(torch.ones(1000) + torch.ones(1000)).shape for _ in range(3)]) == 12000


def test_a_table_replaces_its_own_place_alone(tmp_path):
    page = tmp_path / "speed.md"
    write_table(page, "first", [["a"], ["old"]])
    write_table(page, "second", [["b"], ["kept"]])
    write_table(page, "first", [["a"], [ratio(2.5, at_most=2)], [ratio(2.5, at_least=2)]])
    assert read_table(page, "first") == [["a"], ["**2.50×**"], ["2.50×"]]
    assert read_table(page, "second") == [["b"], ["kept"]]


def test_the_device_command_runs_its_tests_and_writes_both_precisions(tmp_path, monkeypatch):
    def run(command, cwd):
        """In this process, on a layer that is small enough."""
        module, *arguments = map(str, command[2:])
        if module == "pytest":
            return subprocess.CompletedProcess(command, not all((cwd / each).exists() for each in arguments[3:]))
        monkeypatch.setattr(sys, "argv", [module, *arguments, "--seconds", "0"])
        return subprocess.CompletedProcess(command, speed.main())

    monkeypatch.setattr(layers, "SHAPES", [layers.Shape(1, 32, 32, 5)])
    monkeypatch.setattr(device.subprocess, "run", run)
    monkeypatch.setattr(sys, "argv", ["", "--device", "cpu", "--tables", "layers", "--page", str(tmp_path / "a.md")])
    device.main()
    for dtype, operations in (("float32", "1.33×"), ("bfloat16", "8.00×")):  # So narrow a layer stacks in bf16.
        assert read_table(tmp_path / "a.md", f"layers, cpu, {dtype}")[1][1] == operations
