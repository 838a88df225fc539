import pickle
import zipfile

import numpy as np
import pytest
import torch

from jaxinfer.checkpoint.torch_format import stored_tensors


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pytorch_model.bin"


def rewrite(path, suffix, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name.endswith(suffix) else data)


def test_it_reads_what_pytorch_reads(path):
    base = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    tensors = torch.nn.Linear(3, 2).state_dict()  # an OrderedDict with attributes
    tensors |= {"shared": base, "turned": base.T, "part": base[2:5, 1::3], "repeated": base[0].expand(3, 8)}
    tensors |= {"scalar": base[1, 2], "empty": base[:0], "parameter": torch.nn.Parameter(base + 1)}
    tensors |= {
        str(kind): (9 * base).to(kind) for kind in (torch.bfloat16, torch.half, torch.long, torch.bool)
    }
    torch.save(tensors, path)
    stored = stored_tensors(path)
    assert stored.keys() == tensors.keys()
    for name, tensor in tensors.items():
        array = stored[name].read()
        assert f"torch.{array.dtype}" == f"torch.{stored[name].dtype}" == str(tensor.dtype)
        assert array.shape == stored[name].shape == tensor.shape
        assert array.flags.c_contiguous
        np.testing.assert_array_equal(array.astype(np.float64), tensor.detach().double().numpy())


def test_pickled_code_is_refused_by_name_and_not_run(path, tmp_path):
    class OpensAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": torch.ones(2), "extra": OpensAFile()}, path)
    with pytest.raises(ValueError, match=r"asks for _?io\.open"):
        stored_tensors(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("data/0", lambda data: data[:-4], "weight reaches past the end"),
        # The strides (7, 1) become (8, 1), and then (-1, 1).
        ("data.pkl", lambda data: data.replace(b"K\x07K\x01", b"K\x08K\x01"), "weight reaches past the end"),
        ("data.pkl", lambda data: data.replace(b"K\x07K\x01", b"J\xff\xff\xff\xffK\x01"), "whole numbers"),
        ("data.pkl", lambda data: data[:40], "cannot read"),
        ("data.pkl", lambda data: data + bytes(5 << 20), "larger than"),
        ("data.pkl", lambda _: b"\x80\x02}r\x00\x00\x10\x00.", "index out of range"),
        ("data.pkl", lambda _: pickle.dumps([1]), "a dict of tensors"),
        ("data.pkl", lambda _: pickle.dumps({"epoch": 3}), "'epoch' is not a named tensor"),
        ("byteorder", lambda _: b"big", "little-endian"),
    ],
)
def test_a_malformed_archive_is_refused(path, suffix, change, message):
    torch.save({"weight": torch.ones(5, 7)}, path)
    rewrite(path, suffix, change)
    with pytest.raises(ValueError, match=message):
        stored_tensors(path)


def test_a_flipped_bit_is_found_on_reading(path):
    torch.save({"weight": torch.ones(5, 7)}, path)
    one = np.float32(1).tobytes()
    path.write_bytes(path.read_bytes().replace(one * 35, one * 34 + bytes(4)))
    with pytest.raises(ValueError, match="CRC"):
        stored_tensors(path)["weight"].read()


def test_the_format_before_zip_is_refused(path):
    torch.save({"weight": torch.ones(2)}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="not a zip archive"):
        stored_tensors(path)
