"""`nox` builds an environment, checks the code and runs the tests."""

import nox


@nox.session(reuse_venv=True)
def tests(session: nox.Session) -> None:
    """Lint, check types, and test the package as it installs. Arguments after `--` go to pytest."""
    session.install(".[dev]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("pytest", *session.posargs)
