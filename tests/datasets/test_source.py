"""Training from tensors, Datasets and folders of images."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensordict import TensorDict
from torch import nn
from torch.utils.data import TensorDataset

import trl_agents as ta

from helpers import KEY, assert_close, assert_same, last_checkpoint, metrics_of

TINY = {"latent": 4, "critic_steps": 2}
QUICK = {"batch_size": 4, "backend": "eager"}


def test_a_tensor_and_a_dataset_give_the_same_run_and_each_epoch_is_reported(tmp_path):
    data = torch.randint(256, (10, 1, 5, 5), dtype=torch.uint8)
    labelled = TensorDataset(data / 255, torch.arange(10))
    run = ta.train(
        ta.wgan(data, hidden=(8,), **TINY), data, steps=4, log_every=2, out=tmp_path, **QUICK
    )
    assert_same(
        ta.train(ta.wgan(labelled, hidden=(8,), **TINY), labelled, steps=4, **QUICK).state,
        run.state,
    )
    averages = ["loss_critic", "loss_generator", "score_generated", "score_real"]
    averages = ["grad_norm/loss_critic", "grad_norm/loss_generator", *averages]
    assert list(run.metrics[0]) == ["step", "member", "seed", *averages, "seconds"]
    assert run.state["optimizers", "loss_critic", "count"] == 8
    grids = sorted((tmp_path / "samples").iterdir())
    assert [grid.name for grid in grids] == ["step-000000002.png", "step-000000004.png"]
    made = run.agent.act(run.state, TensorDict({}, [64]), KEY)[1]["sample"]
    corner = np.asarray(Image.open(grids[1]).resize((56, 56), Image.Resampling.NEAREST))[1:6, 1:6]
    assert corner.tolist() == (made[0, 0] * 255).round().tolist()


@pytest.mark.slow
def test_a_population_is_its_seeds_alone_and_resumes_exactly(tmp_path):
    data = torch.randn(30, 2).double()
    agent, settings = (
        ta.wgan(data, hidden=(8,), **TINY),
        {"batch_size": 4, "log_every": 2, "backend": "traced"},
    )
    for name, steps in (("whole", 6), ("parts", 3)):
        ta.train(
            agent, data, steps=steps, vary={"penalty": [1, 10]}, out=tmp_path / name, **settings
        )
    with pytest.raises(ta.InputError, match="checksum"):
        ta.resume(tmp_path / "parts", env=data + 1, steps=6)
    run = ta.resume(tmp_path / "parts", env=data, steps=6)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert last_checkpoint(whole).read_bytes() == last_checkpoint(parts).read_bytes()
    assert metrics_of(whole) == metrics_of(parts)
    assert_close(run.state[1], ta.train(agent, data, steps=6, **QUICK).state)

    batch, before = TensorDict(sample=torch.randn(8, 2), batch_size=8), run.state.clone()
    together = torch.vmap(agent.update, (0, None, None))(run.state, batch, KEY)[0]
    assert_close(together[1], agent.update(run.state[1], batch, KEY)[0])
    assert_same(run.state, before)


@pytest.mark.parametrize("backend", ["traced", pytest.param("compiled", marks=pytest.mark.long)])
def test_a_folder_of_mixed_images_on_the_command_line(cli, backend):
    Path("pictures/more").mkdir(parents=True)
    Image.new("RGB", (90, 30), (255, 0, 0)).save("pictures/a.PNG")
    Image.new("RGBA", (5, 5), (0, 0, 0, 0)).save("pictures/b.png")
    Image.fromarray(np.full((20, 20), 128 * 256, np.uint16)).save("pictures/c.png")
    Image.new("RGB", (8, 9), (0, 0, 255)).convert("P").save("pictures/d.gif")
    Image.new("CMYK", (70, 70), (0, 0, 0, 255)).save("pictures/more/e.tiff")
    Path("pictures/notes.txt").write_text("not an image")
    Path("pictures/._a.png").write_text("what macOS leaves behind")
    images = ta.data.load_images("pictures")
    assert images.shape == (5, 3, 64, 64)
    colours = [[255, 0, 0], [255] * 3, [128] * 3, [0, 0, 255], [0, 0, 0]]
    assert images[:, :, 30, 30].tolist() == colours

    short = f"--steps 2 --batch-size 2 --channels 2 --latent 4 --critic-steps 1 --backend {backend}"
    status, out, _ = cli(f"train wgan pictures {short} --env-kwargs size=19 --out run")
    assert (status, "loss_generator" in out) == (0, True)
    assert cli("resume run --steps 3")[0] == 0
    assert Image.open("run/samples/step-000000003.png").mode == "RGB"
    assert "has no environment" in cli("eval run")[2]

    Path("pictures/torn.png").write_bytes(Path("pictures/a.PNG").read_bytes()[:60])
    status, _, errors = cli("train wgan pictures")
    assert (status, "torn.png" in errors) == (2, True)


def test_deep_images_links_and_run_folders(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "elsewhere").mkdir()
    Image.fromarray(np.full((4, 4), 0.2, np.float32)).save(tmp_path / "data/a.tiff")
    Image.fromarray(np.full((4, 4), 51, np.int32)).save(tmp_path / "elsewhere/b.tiff")
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    folder = tmp_path / "data"
    ta.train(ta.wgan(folder, hidden=(8,), **TINY), folder, steps=1, out=folder / "run", **QUICK)
    assert ta.data.load_images(folder).tolist() == [[[[51] * 4] * 4]] * 2


def test_a_dataset_of_pillow_images_with_random_transforms_and_any_labels(tmp_path):
    class Photos(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return Image.new("L", (70 + index, 9), int(torch.randint(255, ()))), "a cat"

    ta.train(ta.wgan(Photos(), channels=2, **TINY), Photos(), steps=1, out=tmp_path, **QUICK)
    run = ta.resume(tmp_path, env=Photos(), steps=2)
    assert run.agent.act(run.state, TensorDict(), KEY)[1]["sample"].shape == (1, 64, 64)


def test_channels_may_come_last(tmp_path):
    data = np.zeros((6, 16, 17, 3), np.uint8)
    run = ta.train(ta.wgan(data, channels=2, **TINY), data, steps=1, out=tmp_path, **QUICK)
    assert (2, 3, 4, 4) in [weight.shape for weight in run.state["params"].values()]
    assert Image.open(tmp_path / "samples/step-000000001.png").mode == "RGB"


def test_a_classifier_of_tokens_keeps_its_frozen_layer():
    tokens = torch.randint(5, (41, 2)), torch.randint(2, (41,))
    frozen = nn.Embedding(5, 3).requires_grad_(False)
    mine = nn.Sequential(frozen, nn.Flatten(), nn.BatchNorm1d(6), nn.Linear(6, 2))
    for weights in ("fresh", "keep"):
        env = ta.data.SamplerEnv(
            mine, tokens, tokens, batch_size=20, observe="3.bias", weights=weights
        )
        assert (env.reset(seed=0)[0].tolist() == mine[3].bias.tolist()) == (weights == "keep")
        env.step(env.action_space.n - 1)
        assert torch.equal(env.classifier[0].weight, frozen.weight)


def test_a_rewriter_trains_with_its_defaults_and_rewrites_any_number_of_images():
    env = ta.data.RewriteEnv(
        nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), PAIRS, PAIRS, batch_size=4
    )
    run = ta.train(ta.data.rewriter(env), env, steps=2, backend="eager")
    assert run.state["counters", "updates"] == 2
    assert run.agent.policy(run.state).module(PAIRS[0][:7]).shape == (7, 1, 4, 4)


PAIRS = torch.rand(8, 1, 4, 4), torch.zeros(8).long()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ta.wgan("absent"), "not a folder of images"),
        (lambda: ta.wgan(torch.zeros(0, 2)), "no rows"),
        (lambda: ta.wgan(torch.tensor([[0], [torch.nan]])), "Row 1 of the data is NaN"),
        (lambda: ta.wgan({"a": 1}), "not dict"),
        (lambda: ta.train(ta.wgan(torch.zeros(4, 2)), torch.zeros(4, 3)), "generator makes"),
        (lambda: ta.data.SamplerEnv(nn.Linear(4, 2), PAIRS, PAIRS), "Observe one of: weight"),
        (lambda: ta.data.SamplerEnv(nn.Linear(4, 2), PAIRS[0], PAIRS), "as many labels"),
        (lambda: ta.data.RewriteEnv(nn.Flatten(), PAIRS, PAIRS), "batch_size .* at most 8"),
        (lambda: ta.data.RewriteEnv(nn.Flatten(), (PAIRS[0] - 1, PAIRS[1]), PAIRS), "in .0, 1."),
        (lambda: ta.data.rewriter("Pendulum-v1"), "see RewriteEnv"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(ta.InputError, match=words):
        mistake()
