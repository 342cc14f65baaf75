import os

import pytest
import torch

import stand_in

if os.environ.get(stand_in.SWITCH):
    stand_in.install()
    DEVICE = pytest.param(stand_in.NAME)
else:
    missing = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
    DEVICE = pytest.param("cuda", marks=[pytest.mark.cuda, missing])


@pytest.fixture(params=[DEVICE])
def device(request):
    return torch.device(request.param, 0)
