"""Times a step of a gymnax task as trl-agents compiles it, and in `lax.scan`, in turns on one core.

    python examples/timing/gymnax_step.py Breakout-MinAtar

Both take the same random actions, restart episodes, and keep the observation.
"""

import os
import statistics
import sys
from time import perf_counter


def main(name="Breakout-MinAtar", copies=16, steps=5_000, turns=9, backend="compiled"):
    import gymnax
    import jax
    import torch

    import trl_agents as ta
    from trl_agents._envs.batch import Seeds
    from trl_agents._envs.source import source_of

    # The batch that training steps, with its checks and its sums of rewards.
    batch = source_of(f"gymnax/{name}").open(Seeds((0,), copies))
    actions = torch.randint(int(batch.spaces.action.n), (steps, copies))

    def our_step(envs, action):
        envs, outcome = batch.step(envs, action)
        return envs, outcome["next"]["reward"]

    env, params = gymnax.make(name)
    keys = jax.random.split(jax.random.key(0), (steps, copies))

    def their_step(carry, row):
        step = jax.vmap(lambda *given: env.step(*given, params))
        observation, state, reward, *_ = step(row[0], carry[1], row[1])
        return (observation, state), reward

    ours = ta.jit(lambda *given: ta.scan(our_step, *given), backend)
    theirs = jax.jit(lambda *given: jax.lax.scan(their_step, *given))
    our_start, their_start = batch.init(ta.random.key(0)), jax.vmap(env.reset)(keys[0])
    rows = keys, jax.numpy.asarray(actions.numpy())

    def microseconds(run, *given):
        start = perf_counter()
        jax.block_until_ready(run(*given))
        return 1e6 * (perf_counter() - start) / (steps * copies)

    times = [
        (microseconds(ours, our_start, actions), microseconds(theirs, their_start, rows))
        for _ in range(1 + turns)
    ][1:]  # the first turn compiles
    ratios = [a / b for a, b in times]
    for label, column in zip(("trl-agents", "lax.scan"), zip(*times, strict=True), strict=True):
        print(f"{label}: {statistics.median(column):.2f} µs for a step of one copy")
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{statistics.median(ratios):.2f} times as long as lax.scan ({spread})")


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):  # before either library starts its threads
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    main(*sys.argv[1:2])
