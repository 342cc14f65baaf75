"""Training in environments: act, remember, and run the updates that are due."""

import torch
from tensordict import TensorDict, TensorDictBase

from trl_agents import random
from trl_agents._agent.agent import Agent
from trl_agents._agent.normalization import LONGEST, SO_FAR
from trl_agents._base.trials import trial
from trl_agents._envs.batch import DONE, REAL, REWARD, TRUNCATED, Batch
from trl_agents._jit import repeat
from trl_agents._torch import devices, tree
from trl_agents._torch.tree import Nest
from trl_agents._training.collecting import Collecting, score_names, scores
from trl_agents._training.footprint import check_blank_memory
from trl_agents._training.updates import Learner, due_updates, on_memory
from trl_agents.memory import Memory
from trl_agents.memory._frames import FrameReplay
from trl_agents.memory._placing import Placed
from trl_agents.memory._replay import preloaded
from trl_agents.memory._user_replay import UserReplay
from trl_agents.random import Key


class Online(Collecting):
    """The state also has "memory" and "tally", and maybe each episode's discounted "returns".

    The tally counts all "episodes". Of those since it was last cleared, "ended" has the sums that
    `episode_columns` names.

    Args:
        example: A state of the agent, for a trial step.
        members: How many states there will be, whose memories must fit together.
        data: What a replay holds from the start.
    """

    @trial("Trying the agent on blank data")
    def __init__(
        self,
        agent: Agent,
        envs: Batch,
        memory: Memory,
        clip_rewards: bool,
        example: Nest,
        members: int = 1,
        data: TensorDictBase | None = None,
    ) -> None:
        super().__init__(agent, envs)
        self.memory, self.warmup, self._clip_rewards = memory, memory.warmup, clip_rewards
        self.shares_frames = isinstance(memory, FrameReplay)
        self.episode_columns = ["length", *score_names(agent.traits, envs.spaces)]
        device = example["counters"]["steps"].device
        state = super().start(example, random.key(0, device))
        taken = self.act(state).taken
        transitions = self.transitions(devices.moved(taken, devices.CPU), envs.blank_outcome())
        has_discount = "gamma" in example.get("hyper", {})
        self._sums = agent.traits.reads_returns and has_discount and data is None  # which has none
        if self._sums:
            transitions["next", SO_FAR] = transitions[REWARD].clone()
        blank = tree.as_nest(memory.init(transitions))
        blank = blank if data is None else preloaded(blank, data)
        self._blank = Placed(blank, "The memory", members)
        state["memory"] = self._blank.on(device)
        check_blank_memory(memory, state["memory"], members)
        self.learner = Learner(agent, memory, state, tree.first_row({"action": taken["action"]}))

    def start(self, agent_state: Nest, key: Key) -> Nest:
        ended = torch.zeros(1 + len(self.episode_columns), dtype=torch.float64)  # after their count
        counts = {"episodes": torch.tensor(0), "ended": ended}
        tally = self.learner.blank_tally(key.device)
        tally |= devices.moved(counts, devices.home(key.device))
        parts = {"memory": self._blank.on(key.device), "tally": tally}
        if self._sums:
            sums = torch.zeros(self.envs.count, 1, device=devices.home(key.device))
            parts["returns"] = {"so_far": sums}
        return super().start(agent_state, key) | parts

    def absorb(self, state: Nest, taken: Nest, outcome: Nest) -> Nest:
        def add(memory: Nest, taken: Nest, outcome: Nest) -> Nest:
            return self.memory.add(memory, self.transitions(taken, outcome))

        if self._sums:
            state, outcome = self._with_returns(state, self.transitions(taken, outcome), outcome)
        before, memory = state["steps"], on_memory(add, state, taken, outcome)
        outcome = devices.moved(outcome, before.device)
        after = before + (
            tree.by_path(outcome)[REAL].sum() if self.envs.has_gaps else self.envs.count
        )
        state = state | {
            "memory": memory,
            "steps": after,
            "tally": self._counted(state["tally"], outcome),
        }
        if isinstance(self.memory, UserReplay):  # its batches come from Python
            return state
        return repeat(self.learner.learn, state, due_updates(self.memory, state, before))

    def transitions(self, taken: Nest, outcome: Nest) -> TensorDict:
        found = super().transitions(taken, outcome)
        for key in self.envs.spaces.reward_keys if self._clip_rewards else ():
            found[key] = found[key].clamp(-1, 1)
        return found

    def _with_returns(self, state: Nest, step: TensorDict, outcome: Nest) -> tuple[Nest, Nest]:
        before, gamma = state["returns"]["so_far"], state["agent"]["hyper"]["gamma"]
        reward, done, gamma = (x.to(before.device) for x in (step[REWARD], step[DONE], gamma))
        sums = before * gamma + reward
        state = state | {"returns": {"so_far": torch.where(done, 0.0, sums)}}
        # A critic looks past a time limit, so there the episode is taken to repeat for ever.
        length, cut = (x.to(sums.device) for x in (outcome["length"][:, None], step[TRUNCATED]))
        covered = 1 - gamma.clamp(max=1 - 1 / LONGEST) ** length.clamp(min=1)
        sums = torch.where(cut, sums / covered, sums)
        return state, outcome | {"next": outcome["next"] | {SO_FAR: sums}}

    def _counted(self, tally: Nest, outcome: Nest) -> Nest:
        length = outcome["length"][:, None]
        ended = length > 0
        found = scores(self.agent.traits, self.envs.spaces, outcome)
        columns = torch.cat([ended.double(), length.double(), found], 1)
        return tally | {
            "episodes": tally["episodes"] + ended.sum(),
            "ended": tally["ended"] + torch.where(ended, columns, 0.0).sum(0),
        }
