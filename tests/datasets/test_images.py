"""Folders of images with more than 8 bits, or with other files among them."""

import numpy as np
import pytest
import torch
from PIL import Image

import trl_agents as ta

TINY = {"hidden": (4,), "latent": 2, "critic_steps": 1}


def flat(value, dtype):
    return Image.fromarray(np.full((4, 4), value, dtype))


@pytest.mark.slow(but=["values0-float32-tiff-expected0"])
@pytest.mark.parametrize(
    ("values", "dtype", "ending", "expected"),
    [
        ([0.99, 1.01], np.float32, "tiff", [250, 255]),
        ([0.5, 51, 200], np.float32, "tiff", [0, 51, 200]),
        ([-1, -0.6, 1], np.float32, "tiff", [0, 51, 255]),
        ([200, 300], np.uint16, "png", [170, 255]),
        ([200, 300], np.uint16, "pgm", [170, 255]),
        ([200, 300], np.int32, "tiff", [170, 255]),
        ([200, 257 * 100], np.int32, "tiff", [1, 100]),
    ],
)
def test_a_folder_has_one_scale(tmp_path, values, dtype, ending, expected):
    for number, value in enumerate(values):
        flat(value, dtype).save(tmp_path / f"{number}.{ending}")
    assert ta.data.load_images(tmp_path)[:, 0, 0, 0].tolist() == expected


def test_a_dataset_of_pillow_images_has_one_scale(tmp_path):
    pictures = torch.utils.data.Subset([flat(x, np.float32) for x in (0.99, 1.01)], [0, 1])
    ta.train(ta.wgan(pictures, **TINY), pictures, steps=1, backend="eager", out=tmp_path)
    same = torch.tensor([250, 255], dtype=torch.uint8).reshape(2, 1, 1, 1).repeat(1, 1, 4, 4)
    assert ta.resume(tmp_path, env=same).steps == 1  # which checks the data's checksum


def test_a_run_whose_images_were_scaled_alone_goes_on_with_those(tmp_path):
    then = torch.tensor([252, 1], dtype=torch.uint8).reshape(2, 1, 1, 1).repeat(1, 1, 4, 4)
    agent, settings = ta.wgan(then, **TINY), {"backend": "eager", "batch_size": 2}
    ta.train(agent, then, steps=1, out=tmp_path / "run", **settings)
    for number, value in enumerate((0.99, 1.01)):
        flat(value, np.float32).save(tmp_path / f"{number}.tiff")
    run = ta.resume(tmp_path / "run", env=tmp_path, steps=2)
    assert (run.state == ta.train(agent, then, steps=2, **settings).state).all()


def test_a_pixel_that_is_no_number_names_its_file(tmp_path):
    flat(np.nan, np.float32).save(tmp_path / "hole.tiff")
    with pytest.raises(ta.InputError, match=r"hole\.tiff.*NaN"):
        ta.data.load_images(tmp_path)


def test_pictures_that_cannot_be_read_are_counted_and_refused(tmp_path):
    for name in ("a.heic", "b.HEIC", "c.nef"):
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ta.InputError, match=r"2 \.heic, 1 \.nef"):
        ta.data.load_images(tmp_path)
    flat(7, np.uint8).save(tmp_path / "d.png")
    with pytest.raises(ta.InputError, match=r"2 \.heic, 1 \.nef .* Convert"):
        ta.data.load_images(tmp_path)


@pytest.mark.parametrize(
    ("name", "start"), [("labels.h5", b"\x89HDF\r\n\x1a\n"), ("film.mpg", b"\0\0\1\xb3")]
)
def test_files_that_are_no_pictures_are_ignored(tmp_path, name, start):
    flat(7, np.uint8).save(tmp_path / "a.png")
    (tmp_path / name).write_bytes(start + b"\1" * 99)
    assert ta.data.load_images(tmp_path).unique().tolist() == [7]
