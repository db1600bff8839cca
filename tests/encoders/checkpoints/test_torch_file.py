import numpy as np
import pytest
import torch

from jaxprobe import JaxprobeError
from jaxprobe.encoders.checkpoints.torch_file import TorchFile


@pytest.fixture(params=["zip", "legacy"])
def save(request, tmp_path):
    def save(content):
        path = tmp_path / "pytorch_model.bin"
        torch.save(content, path, _use_new_zipfile_serialization=request.param == "zip")
        return path

    return save


def test_every_kind_of_tensor_reads_as_pytorch_wrote_it(save):
    matrix = torch.randn(5, 7)
    tensors = torch.nn.Linear(3, 2).state_dict()
    tensors |= {
        "tied": matrix,
        "transposed": matrix.T,
        "slice": matrix[1:4, 2::2],
        "expanded": torch.arange(4).expand(2, -1),
        "scalar": torch.tensor(2.5),
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "mask": matrix > 0,
        **{str(dtype): matrix.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double)},
    }
    file = TorchFile(save(tensors))
    assert file.shapes == {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(file.read(name).astype(float), tensor.detach().double())


def test_no_object_is_ever_built(save, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return (tmp_path / "made").mkdir, ()

    path = save({"weight": torch.zeros(1), "extra": MakesAFolder()})
    with pytest.raises(JaxprobeError, match="only tensors are loaded"):
        TorchFile(path)
    assert not (tmp_path / "made").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "made").exists()


def test_damaged_files_are_refused(save):
    with pytest.raises(JaxprobeError, match="not a state dict"):
        TorchFile(save({"model": {"weight": torch.zeros(1)}, "epoch": 3}))
    path = save({"weight": torch.zeros(100)})
    for content in (path.read_bytes()[:-50], b"", b"version https://git-lfs.github.com/spec/v1"):
        path.write_bytes(content)
        with pytest.raises(JaxprobeError, match="damaged"):
            TorchFile(path)
