import pytest

from tests.formats.lerobot.samples import unpacked


@pytest.fixture
def v2(tmp_path):
    return unpacked("v2", tmp_path)


@pytest.fixture
def v3(tmp_path):
    return unpacked("v3", tmp_path)


@pytest.fixture(params=["v2", "v3"])
def sample(request, tmp_path):
    return unpacked(request.param, tmp_path)
