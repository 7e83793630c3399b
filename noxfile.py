"""`nox` builds two environments, checks the code and runs the tests."""

import os
import shutil

import nox

CONDA = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)


@nox.session(reuse_venv=True)
def tests(session: nox.Session) -> None:
    """Lint, check types, and test the package as it installs. Arguments after `--` go to pytest."""
    session.install(".[dev]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    # Small tensors gain little from threads, so each core gets a process instead.
    session.run("pytest", "-n", "auto", "--maxprocesses=4", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session(
    python="3.12" if CONDA else False,
    venv_backend=CONDA or "none",
    venv_params=["--override-channels", "--channel=conda-forge"],
    reuse_venv=True,
)
def detectron2(session: nox.Session) -> None:
    """Test the Detectron2 plugin on conda-forge's build, since PyPI has none."""
    if CONDA is None:
        stop = session.error if os.environ.get("CI") else session.skip
        stop(
            "The Detectron2 tests need micromamba, mamba or conda, and none is on the PATH. Miniforge has two of "
            "them: https://conda-forge.org/download/"
        )
    session.conda_install("--override-channels", "detectron2=0.6=cpu*", channel="conda-forge")
    session.install(".[timm]", "hypothesis", "pytest")
    session.run("pytest", "tests/detection", *session.posargs)
