"""`nox` checks the code, runs the tests in three environments, and builds the docs."""

import os
import shutil

import nox

CONDA = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)


def run_tests(session: nox.Session, *arguments: str) -> None:
    # Small tensors gain little from threads, so each core gets a process instead.
    env = {"OMP_NUM_THREADS": "1"}
    if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # Mirrors ask for decades, which overflows in httpcore2 2.19.
        env["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 86400))
    session.run("pytest", "-n", "auto", "--maxprocesses=4", *arguments, *session.posargs, env=env)


@nox.session(python="3.14", reuse_venv=True)
def tests(session: nox.Session) -> None:
    """Lint, check types, and test the package as it installs. Arguments after `--` go to pytest."""
    session.install(".[dev]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    run_tests(session)


@nox.session(python="3.15", reuse_venv=True)
def docs(session: nox.Session) -> None:
    """Build the manual into `site`. A warning fails it."""
    session.install(*nox.project.dependency_groups(nox.project.load_toml(), "docs"))
    session.run("zensical", "build", "--clean", "--strict")


@nox.session(python="3.15", reuse_venv=True)
def latest_python(session: nox.Session) -> None:
    """A quick check of the core and the timm plugin, where the command's libraries have no build."""
    session.install(".[timm,test]")
    run_tests(session, "tests/surgery/test_checkpoints.py", "tests/values", "tests/test_operations.py")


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
    session.install(".[detect,test]")
    run_tests(session, "tests/detection", "tests/test_operations.py")
