import pytest
from detectron2.engine import defaults

from small import write_dataset


@pytest.fixture(autouse=True)
def _short_logs(monkeypatch):
    """Describing the machine and colouring the config take longer than a small run does."""
    monkeypatch.setattr(defaults, "collect_env_info", str)
    monkeypatch.setattr(defaults, "_highlight", lambda code, filename: code)


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def rotated_dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("rotated"), rotated=True)
