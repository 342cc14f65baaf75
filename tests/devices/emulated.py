"""What .ci/arm runs: machine code must agree with eager torch, and must learn."""

import platform
import warnings

import torch

import trl_agents as ta
from trl_agents._base.errors import Notice

ENV = "pure/CartPole-v1"

warnings.simplefilter("error", Notice)  # such as that a part runs traced
print(platform.machine(), torch.__version__, torch.backends.cpu.get_cpu_capability())
for recipe, first, steps in ((ta.dqn, 1_020, 10_000), (ta.ppo, 256, 20_000)):
    agent = recipe(ENV)
    compiled, eager = (
        ta.train(agent, ENV, steps=first, eval_every=0, backend=backend).state["params"]
        for backend in ("compiled", "eager")
    )
    torch.testing.assert_close(compiled.to_dict(), eager.to_dict(), atol=1e-3, rtol=0)
    run = ta.train(agent, ENV, steps=steps, eval_every=0, backend="compiled")
    score = float(ta.evaluate(agent, run.state, ENV, episodes=2).mean())
    print(recipe.__name__, "scores", score)
    assert score > 100, "a random policy scores about 22"
