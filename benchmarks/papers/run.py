"""Run one of the papers' experiments. Run it again to go on after a kill, or to add seeds."""

import argparse
from pathlib import Path

import yaml

import ensemble
import methods
import mnist_rot
import zeiler_fergus
from anyangle_cli._errors import CommandError
from anyangle_cli._training.loop import start_accelerator
from steps import Steps
from tables import print_time

EXPERIMENTS = {module.__name__: module for module in (ensemble, methods, mnist_rot, zeiler_fergus)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a file in configs/")
    parser.add_argument("protocol", help="a protocol in that file: full or reduced")
    parser.add_argument("--data", type=Path, required=True, help="mnist.npz, or a folder of images")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--workers", type=int, default=0, help="processes that read images")
    parser.add_argument("--dataset", help="whose figures from the paper to print: by default, the config's first")
    arguments = parser.parse_args()
    config = yaml.safe_load(arguments.config.read_text(encoding="utf-8"))
    if arguments.protocol not in config["protocols"]:
        parser.error(f"the protocols of {arguments.config} are {', '.join(config['protocols'])}")
    protocol = config["protocols"][arguments.protocol]
    experiment = EXPERIMENTS[config["experiment"]]
    figures = config.get("paper", {})
    paper = figures.get(arguments.dataset or next(iter(figures), None), {})
    steps = Steps(arguments.out, start_accelerator(protocol["precision"]), arguments.workers)
    try:
        steps.hold_to(protocol)
        for seed in arguments.seeds:
            experiment.run(protocol, arguments.data, steps, seed)
        if steps.accelerator.is_main_process:
            experiment.report(protocol, arguments.out, paper)
            print_time(arguments.out)
    except CommandError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
