import pytest
import torch
from hypothesis import settings

from anyangle._conv import fused

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def compiler():
    """Each fused kernel takes seconds to compile, so only a test that asks for this does that."""
    real, fused.compiled = fused.compiled, lambda step: step
    return real
