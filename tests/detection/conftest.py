import pytest

from small import write_dataset


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def rotated_dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("rotated"), rotated=True)
