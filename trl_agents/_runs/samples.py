"""Pictures of what a generator makes, which show its progress better than numbers do."""

from pathlib import Path

import torch
from tensordict import TensorDict

from trl_agents import random
from trl_agents._envs import images
from trl_agents._envs.datasets import SAMPLE, SampleForm
from trl_agents._runs.storage.files import replacing
from trl_agents._runs.trainer import Trainer

_GRID = 64


def draw_samples(trainer: Trainer, folder: Path) -> None:
    """If the policy makes pictures out of nothing, draw a grid: the same draws each time."""
    if not trainer.agent.traits.samples:
        return
    key, members = random.key(0, trainer.state["keys"].device), len(trainer.members)
    for index, state in enumerate(TensorDict(trainer.agent_state, [members])):
        made = trainer.agent.act(state, TensorDict({}, [_GRID]), key, explore=False)[1]
        samples = made.get(SAMPLE, torch.empty(0))
        if (pictures := SampleForm(samples.shape[1:], True).as_pictures(samples)) is not None:
            member = f"-member-{index}" if members > 1 else ""
            with replacing(folder / "samples" / f"step-{trainer.steps:09d}{member}.png") as file:
                images.grid(pictures).save(file, "png")
