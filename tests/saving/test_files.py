"""A file is written whole or not at all, and a bad one is refused without running anything."""

import io
import json
import os
import pickle
import re
import sys
import zipfile

import numpy as np
import pytest

import jaxrkhs as rk
from jaxrkhs.saving import archive

pytestmark = pytest.mark.quick


@pytest.fixture
def model():
    return rk.Function(rk.RBF(0.5), np.arange(5.0), np.ones(5))


@pytest.fixture
def path(tmp_path, model):
    rk.save(tmp_path / "model.rk", model)
    return tmp_path / "model.rk"


def replace(path, name, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as file:
        members = {member: file.read(member) for member in file.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w", compression) as file:
        for member, content in members.items():
            file.writestr(member, content)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_numpy_and_json_can_read_the_file(path):
    with np.load(path) as members:
        assert json.loads(members["jaxrkhs.json"])["version"] == 3
        assert members["0"] == 0.5


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file(path, model, monkeypatch, failure):
    def fail(*_, **__):
        raise failure

    before = path.read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(type(failure)):
        rk.save(path, 2 * model)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_missing_folder_or_file_is_named(tmp_path, model):
    for act in (lambda path: rk.save(path, model), rk.load):
        with pytest.raises(FileNotFoundError, match=r"nowhere.model\.rk"):
            act(tmp_path / "nowhere" / "model.rk")


def test_a_file_cut_anywhere_is_refused(path):
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"truncated|not a jaxrkhs model|empty"):
            rk.load(path)


def test_a_changed_byte_is_refused_or_changes_nothing(path, model):
    whole, refused = path.read_bytes(), 0
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x11]) + whole[place + 1 :])
        try:
            assert repr(rk.load(path)) == repr(model)
        except ValueError as error:
            refused += str(path) in str(error)
    assert refused > len(whole) / 6


def test_foreign_files_are_refused_unopened(path):
    marker = path.with_name("ran")
    np.savez(buffer := io.BytesIO(), alpha=np.ones(3))
    for content in (pickle.dumps(Marker(marker)), buffer.getvalue(), npy(np.ones(3)), b"x,y\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a jaxrkhs model"):
            rk.load(path)
    assert not marker.exists()


def test_a_pickled_array_is_not_unpickled(path):
    marker = path.with_name("ran")
    replace(path, "0.npy", lambda _: npy(np.array([Marker(marker)])))
    with pytest.raises(ValueError, match="only numbers are read"):
        rk.load(path)
    assert not marker.exists()


def test_a_name_in_the_file_is_not_imported(path):
    replace(path, "jaxrkhs.json", lambda text: text.replace(b'"RBF"', b'"colorsys.RBF"'))
    sys.modules.pop("colorsys", None)
    with pytest.raises(ValueError, match="no part of a model"):
        rk.load(path)
    assert "colorsys" not in sys.modules


def test_a_newer_format_asks_for_an_upgrade(path):
    replace(path, "jaxrkhs.json", lambda _: json.dumps({"version": archive.VERSION + 1}))
    with pytest.raises(ValueError, match="Upgrade jaxrkhs"):
        rk.load(path)


def test_a_claimed_size_is_not_allocated(path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    replace(path, "0.npy", lambda _: buffer.getvalue())
    with pytest.raises(ValueError, match="does not hold that many"):
        rk.load(path)
    replace(path, "0.npy", lambda _: npy(np.zeros(10**6)), zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="claims"):
        rk.load(path)


def test_a_model_larger_than_the_memory_is_refused(path, monkeypatch):
    replace(path, "0.npy", lambda _: npy(np.zeros(10**7)))
    monkeypatch.setattr("jaxrkhs.core.memory.host_bytes", lambda: 10**8)
    with pytest.raises(rk.TooLargeError, match="larger machine"):
        rk.load(path)


@pytest.mark.parametrize("kernel", [rk.Linear() ** 2, rk.Polynomial(2, 0.0)], ids=repr)
@pytest.mark.parametrize("degree", [10**8, 10**4000], ids=["1e8", "1e4000"])
def test_a_degree_whose_features_could_not_be_listed_is_refused(path, kernel, degree):
    """With one column there is one monomial of any degree, so their number is no limit."""
    rk.save(path, rk.Function(kernel, [1.0, 2.0], [1.0, 1.0]))
    edit = lambda text: re.sub(rb'("exponent"|"degree"): 2', rb"\1: %d" % degree, text)
    explicit = lambda text: text.replace(
        b'"Function", "fields": {', b'"Explicit", "fields": {"weights": [1], '
    )
    replace(path, "jaxrkhs.json", lambda text: explicit(edit(text)))
    with pytest.raises(ValueError, match=r"damaged.*(weights do not fit|too large)"):
        rk.load(path)


def test_invalid_parameters_are_refused(path):
    replace(path, "0.npy", lambda _: npy(np.float32(-1)))
    with pytest.raises(ValueError, match=r"damaged.*lengthscale"):
        rk.load(path)
