"""Environments around a classifier in training, whose rewards come from a validation split."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable
from typing import SupportsInt

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset

from trl_agents._base.errors import InputError
from trl_agents._bind.resetting import reset
from trl_agents._datasets.source import as_floats, columns_of
from trl_agents._envs.spaces import MASK, Array, GymEnv, Info
from trl_agents._settings.fields import checked
from trl_agents._torch import generators

Labelled = tuple[Tensor, Tensor] | Dataset[object]
Observation = Array | dict[str, Array]  # a dict if it has an action mask
MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


def _sgd(weights: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(weights, 0.1)


class _ClassifierEnv(GymEnv):
    """Each episode trains a copy of the classifier from the start. That is `classifier`."""

    def __init__(
        self,
        classifier: nn.Module,
        train: Labelled,
        validation: Labelled,
        optimizer: MakeOptimizer,
        weights: str,
    ) -> None:
        if weights not in ("fresh", "keep"):
            raise InputError(f"weights is 'fresh' or 'keep', not {weights!r}.")
        self._fresh = weights == "fresh"
        self._original, self._make_optimizer = copy.deepcopy(classifier).cpu(), optimizer
        self.classifier = copy.deepcopy(self._original)
        self._train = _labelled(train, "train")
        self._validation = _labelled(validation, "validation")

    def _restart(self, seed: int | None) -> None:
        super().reset(seed=seed)
        self.classifier.load_state_dict(self._original.state_dict())
        with self._seeded(), torch.no_grad():
            for module in self.classifier.modules() if self._fresh else ():
                reset(module)
        self._optimizer = self._make_optimizer(self.classifier.parameters())

    def _fit(self, inputs: Tensor, labels: Tensor, steps: int = 1) -> None:
        self.classifier.train()
        with self._seeded(), torch.enable_grad():
            for _ in range(steps):
                self._optimizer.zero_grad()
                cross_entropy(self.classifier(inputs), labels).backward()
                self._optimizer.step()

    @torch.no_grad()
    def _validation_logits(self) -> Tensor:
        logits: Tensor = self.classifier.eval()(self._validation[0])
        return logits

    def _seeded(self) -> contextlib.AbstractContextManager[None]:
        """Weights and dropout are drawn from the episode's seed."""
        return generators.private(int(self.np_random.integers(2**62)))


class SamplerEnv(_ClassifierEnv):
    """An action is the index of the mini-batch that a classifier trains on next.

    The reward is how far the logarithm of the validation loss falls.

    Args:
        classifier: From a batch of inputs to logits. It is copied, and never changed.
        train: Inputs and labels, or a Dataset of pairs. It is cut into mini-batches in order, and
            the last takes what is left over.
        steps: The length of an episode.
        observe: The name of the parameter that is observed. By default it is the weight of the
            second convolution.
        cooldown: Steps for which a mini-batch is masked once it was picked. Without any, a greedy
            agent may pick its favourite every time.
        optimizer: Makes the classifier's optimizer. By default it is SGD at a rate of 0.1.
        weights: "fresh" redraws those that aren't frozen for each episode. "keep" starts each
            from the classifier as it is now.
    """

    def __init__(
        self,
        classifier: nn.Module,
        train: Labelled,
        validation: Labelled,
        *,
        batch_size: int = 64,
        steps: int = 100,
        observe: str | None = None,
        cooldown: int = 0,
        optimizer: MakeOptimizer = _sgd,
        weights: str = "fresh",
    ) -> None:
        super().__init__(classifier, train, validation, optimizer, weights)
        size = checked("batch_size", batch_size, int, low=1)
        starts = list(range(size, len(self._train[0]) - size + 1, size))
        self._batches = list(zip(*(x.tensor_split(starts) for x in self._train), strict=True))
        self._length = checked("steps", steps, int, low=1)
        self._cooldown = checked("cooldown", cooldown, int, low=0, below=len(self._batches))
        self._observed = _parameter(self.classifier, observe)
        seen = Box(-np.inf, np.inf, (self._observed.numel(),))
        masked = Dict({"observation": seen, MASK: MultiBinary(len(self._batches))})
        self.observation_space = masked if self._cooldown else seen
        self.action_space = Discrete(len(self._batches))

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[Observation, Info]:
        self._restart(seed)
        self._picked: list[int] = []
        self._loss = self._validation_loss()
        return self._observation(), {"validation_loss": self._loss}

    def step(self, action: SupportsInt) -> tuple[Observation, float, bool, bool, Info]:
        self._picked.append(int(action))
        self._fit(*self._batches[int(action)])
        before, self._loss = self._loss, self._validation_loss()
        over = len(self._picked) >= self._length
        info: Info = {"validation_loss": self._loss}
        return self._observation(), math.log(before / self._loss), False, over, info

    def _validation_loss(self) -> float:
        return float(cross_entropy(self._validation_logits(), self._validation[1]).clamp(min=1e-12))

    def _observation(self) -> Observation:
        weights = self._observed.detach().flatten().numpy().copy()
        if not self._cooldown:
            return weights
        mask = np.ones(len(self._batches), np.int8)
        mask[self._picked[-self._cooldown :]] = 0
        return {"observation": weights, MASK: mask}


class RewriteEnv(_ClassifierEnv):
    """An observation is a batch of training images, and the action is that batch rewritten.

    The reward is the validation accuracy of a new classifier after `steps` steps on the rewritten
    batch. That ends the episode, with a fresh batch as its last observation.

    Args:
        classifier: From a batch of images to logits. It is copied, and never changed.
        train: Images, as bytes or in [0, 1], and labels. Or a Dataset of such pairs.
        optimizer: Makes the classifier's optimizer. By default it is SGD at a rate of 0.1.
        weights: "fresh" redraws those that aren't frozen for each episode. "keep" starts each
            from the classifier as it is now.
    """

    def __init__(
        self,
        classifier: nn.Module,
        train: Labelled,
        validation: Labelled,
        *,
        batch_size: int = 64,
        steps: int = 10,
        optimizer: MakeOptimizer = _sgd,
        weights: str = "fresh",
    ) -> None:
        super().__init__(classifier, train, validation, optimizer, weights)
        images = self._train[0]
        if images.ndim != 4 or images.min() < 0 or images.max() > 1:
            raise InputError(
                "Images must be [images, channels, height, width], as bytes or in [0, 1]."
            )
        self._size = checked("batch_size", batch_size, int, low=1, high=len(images))
        self._steps = checked("steps", steps, int, low=1)
        self.observation_space = Box(0, 1, (self._size, *images.shape[1:]))
        self.action_space = Box(0, 1, (self._size, *images.shape[1:]))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        self._restart(seed)
        return self._draw(), {}

    def step(self, action: ArrayLike) -> tuple[Array, float, bool, bool, Info]:
        self._fit(torch.tensor(np.asarray(action, np.float32)), self._labels, self._steps)
        right = self._validation_logits().argmax(-1) == self._validation[1]
        return self._draw(), float(right.float().mean()), True, False, {}

    def _draw(self) -> Array:
        rows = self.np_random.choice(len(self._train[0]), self._size, replace=False)
        images, self._labels = (part[rows] for part in self._train)
        return images.numpy()


def _labelled(data: Labelled, name: str) -> tuple[Tensor, Tensor]:
    columns = columns_of(data, 2)
    if len(columns) != 2 or not 0 < len(columns[0]) == len(columns[1]):
        raise InputError(f"{name} must be inputs and as many labels, or a Dataset of such pairs.")
    if columns[1].is_floating_point() or columns[1].ndim != 1:
        raise InputError(f"The labels of {name} must be whole numbers, one for each input.")
    inputs = columns[0].detach().cpu()
    tokens = inputs.dtype in (torch.int32, torch.int64)
    return inputs if tokens else as_floats(inputs), columns[1].cpu().long()


def _parameter(classifier: nn.Module, name: str | None) -> Tensor:
    known = dict(classifier.named_parameters())
    convolutions = [module for module in classifier.modules() if isinstance(module, nn.Conv2d)]
    if name is None and len(convolutions) > 1:
        return convolutions[1].weight
    if name not in known:
        cause = f"parameter '{name}'" if name else "second convolution"
        raise InputError(f"The classifier has no {cause}. Observe one of: {', '.join(known)}.")
    return known[name]
