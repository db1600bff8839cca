import pytest

from jaxprobe.encoders.base import EncoderOptions
from tests import tiny_recurrent
from tests.support import devices


@pytest.fixture(scope="session")
def options():
    """Small batches, so that there are several."""
    return EncoderOptions(devices(1), tokens_per_device=200)


@pytest.fixture(scope="session")
def laser1_folder(tmp_path_factory):
    return tiny_recurrent.save_laser1(tmp_path_factory.mktemp("laser 1"))


@pytest.fixture(scope="session")
def laser2_folder(tmp_path_factory):
    return tiny_recurrent.save_laser2(tmp_path_factory.mktemp("laser 2"))


@pytest.fixture(scope="session")
def elmo_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("elmo models")
    tiny_recurrent.save_elmo(root / "German", "de", seed=0)
    tiny_recurrent.save_elmo(root / "170", "ru", seed=2)
    return root
