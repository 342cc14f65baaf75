"""What the examples on data share: scikit-learn's handwritten digits (extra `examples`).

They are the test set of the UCI Optical Recognition of Handwritten Digits data, by E. Alpaydin and
C. Kaynak.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

Split = tuple[Tensor, Tensor]


def splits() -> list[Split]:
    """Images [n, 1, 8, 8] in [0, 1], and labels: 1,000 to train, 300 to validate, 497 to test."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return [(images[rows], labels[rows]) for rows in order.tensor_split([1000, 1300])]


def classifier() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.Flatten(),
        nn.LayerNorm(128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


@torch.no_grad()
def accuracy(network: nn.Module, split: Split) -> float:
    return float((network.eval()(split[0]).argmax(-1) == split[1]).float().mean())
