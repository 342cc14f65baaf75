"""`team`: joins an agent or a fixed policy for each group into one agent."""

import math
from collections.abc import Callable, Mapping

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_agents import random
from trl_agents._agent.acting import PlainPolicy
from trl_agents._agent.agent import Agent, State
from trl_agents._agent.batches import entry, tensors_of
from trl_agents._agent.teams.players import FixedPolicy, GroupAgent, Player, PlayerLike, player
from trl_agents._agent.traits import Traits
from trl_agents._agent.update.epochs import PRIORITY
from trl_agents._base.errors import InputError, suggestion
from trl_agents._datasets.source import as_floats
from trl_agents._envs.actions import Actions
from trl_agents._envs.batch import DONE
from trl_agents._envs.source import EnvLike, spaces_of
from trl_agents._envs.spaces import MASK, Spaces
from trl_agents._envs.teams import OTHERS, OWN_STATE, PRESENT, STATE, Group, TeamSpaces
from trl_agents._settings.experience import REPLAY
from trl_agents._torch.tree import Nest
from trl_agents.random import Key


def groups(env: EnvLike | Spaces) -> dict[str, Group]:
    """The groups of a PettingZoo environment. Each can stand for `env` when an agent is made."""
    return dict(_team_spaces(env).groups)


def team(env: EnvLike | Spaces, policies: Mapping[str, PlayerLike]) -> Agent:
    """One agent for a whole PettingZoo environment.

    Args:
        policies: For each of `groups(env)`, one of: an agent that was made from the
            group, which learns; `(agent, state)`, which plays greedily; a function from
            observations [..., agents, ...] to their actions; or "random".

    Example:
        >>> env = "pure/simple_tag_v4"
        >>> chasers = ta.ddpg(ta.groups(env)["adversary"].each)
        >>> agent = ta.team(env, {"adversary": chasers, "agent": "random"})
    """
    spaces = _team_spaces(env)
    for name in set(policies) - set(spaces.groups):
        raise InputError(f"There is no group '{name}'. {suggestion(name, spaces.groups)}")
    for name in set(spaces.groups) - set(policies):
        raise InputError(f"The group '{name}' needs an agent, a fixed policy or 'random'.")
    return Team(spaces, {n: player(n, group, policies[n]) for n, group in spaces.groups.items()})


class Team(Agent):
    """Its state has each learning group's own under ("groups", name)."""

    def __init__(self, spaces: TeamSpaces, players: dict[str, Player]) -> None:
        self._team, self._players = spaces, players
        self._learners = {n: p for n, p in players.items() if isinstance(p, GroupAgent)}
        learning = {name: learner.agent.traits for name, learner in self._learners.items()}
        groups = tuple(players) if len(players) > 1 else ()
        if len(kinds := {t.experience for t in learning.values()} or {REPLAY}) > 1:
            raise InputError("A team's groups learn all from replay, or all from rollouts.")
        kept = [(name, *key) for name, learner in self._learners.items() for key in learner.kept]
        reads_state = any(learner.reads(STATE) for learner in self._learners.values())
        rollouts = [x for t in learning.values() if (x := t.run_defaults.get("rollout"))]
        traits = Traits(
            name="Team",
            actions=Actions.plain(spaces),
            experience=kinds.pop(),
            objectives=frozenset(
                self._label(x, n) for n, t in learning.items() for x in t.objectives
            ),
            stored=("action", *kept),
            minibatches=math.lcm(*(t.minibatches for t in learning.values())),
            global_state=spaces.state * reads_state,
            carried=tuple(("groups", n, *path) for n, t in learning.items() for path in t.carried),
            learners=tuple(("groups", name) for name in learning),
            schedules=tuple(x.under("groups", n) for n, t in learning.items() for x in t.schedules),
            run_defaults={"rollout": max(rollouts)} if rollouts else {},  # type: ignore[type-var]
            groups=groups,
            judged=tuple(name for name in groups if name in learning) or groups,
        )
        super().__init__(traits)

    @property
    def learners(self) -> dict[str, Agent]:
        return {name: learner.agent for name, learner in self._learners.items()}

    def policy(self, state: State) -> TensorDictModuleBase:
        return self.played_by(self._policies(state))

    def played_by(self, modules: dict[str, nn.Module]) -> TensorDictModuleBase:
        """With these as the policies of its `learners`."""
        return TeamPolicy(self._players, modules)

    def as_plain(self, state: State) -> PlainPolicy:
        """Only the groups that learn."""
        read = {
            (name, key)
            for name, learner in self._learners.items()
            for key in ("done", *learner.group.observed)
        }
        return PlainPolicy(
            MaskedTeamPolicy(self._learners, self._policies(state)),
            [field for field in self._team.fields if field.key in read],
            [(name, "action") for name in self._learners],
        )

    def write_back(self, state: State) -> None:
        self.unpacked(state)
        for name, learner in self._learners.items():
            learner.agent.write_back(state["groups", name])

    def read_once(self) -> dict[str, object]:
        found = {name: learner.agent.read_once() for name, learner in self._learners.items()}
        return {f"{group}/{name}": x for group in found for name, x in found[group].items()}

    def parts(self) -> tuple[list[object], list[object]]:
        found = [learner.agent.parts() for learner in self._learners.values()]
        found += [([], [x.function]) for x in self._players.values() if isinstance(x, FixedPolicy)]
        return [x for policy, _ in found for x in policy], [x for _, rest in found for x in rest]

    def _init(self, key: Key) -> State:
        counters = {name: torch.tensor(0, device=key.device) for name in ("steps", "updates")}
        state = TensorDict({"counters": counters}, [])
        for name, learner in self._learners.items():
            state["groups", name] = learner.init(self._key_of(name, key))
        return state

    def _act(
        self, state: State, observation: TensorDictBase, key: Key, explore: bool
    ) -> tuple[State, TensorDictBase]:
        state, step = TensorDict(self.unpacked(state), []), tensors_of(observation, "observation")
        if explore:
            state["counters", "steps"] = state["counters", "steps"] + step.numel()

        def choose(name: str, seen: TensorDictBase) -> Tensor:
            group_state = state["groups", name] if name in self._learners else None
            group_state, action, kept = self._players[name].act(
                group_state, seen, self._key_of(name, key), explore
            )
            step.update({(name, *path): x for path, x in kept.items()})
            if group_state is not None:  # schedules count the environment's steps, not its agents'
                state["groups", name] = group_state.set(
                    ("counters", "steps"), state["counters", "steps"]
                )
            return action

        return state, _with_actions(step, self._players, choose)

    def _update(self, state: State, batch: TensorDictBase, key: Key) -> tuple[State, TensorDict]:
        if not self._learners:
            raise InputError("No group of this team learns.")
        state, batch = TensorDict(self.unpacked(state), []), tensors_of(batch, "batch")
        metrics: dict[str, Tensor] = {}
        errors = []
        for name, (agent, rows) in self.shares(state, batch, key).items():
            state["groups", name], found = agent.update(
                state["groups", name], rows, self._key_of(name, key)
            )
            metrics |= {self._label(n, name): x for n, x in found.exclude(PRIORITY).items()}
            if PRIORITY in found and not self.traits.experience.on_policy:
                errors.append(found[PRIORITY].reshape(*batch.batch_size, -1).mean(-1))
        if errors:
            metrics[PRIORITY] = torch.stack(errors).mean(0)
        state["counters", "updates"] = state["counters", "updates"] + 1
        return state, TensorDict(metrics, [])

    def shares(
        self, state: State, batch: TensorDictBase, key: Key
    ) -> dict[str, tuple[Agent, TensorDictBase]]:
        """The agent of each group that learns, and what it gets of a batch."""
        return {
            name: (learner.agent, learner.rows(self._view(state, batch, name, key)))
            for name, learner in self._learners.items()
        }

    def warm_up_action(self, step: TensorDictBase, key: Key) -> Tensor:
        drawn = super().warm_up_action(step, key)
        parts = [
            (drawn if name in self._learners else step["action"])[..., columns]
            for name, columns in self._team.columns.items()
        ]
        return torch.cat(parts, -1)

    def unpacked(self, state: State) -> Nest:
        nest = super().unpacked(state)
        for name, learner in self._learners.items():
            if name not in nest.get("groups", {}):
                raise InputError(f"This state is another agent's: it has no group '{name}'.")
            learner.agent.unpacked(state["groups", name])
        return nest

    def _policies(self, state: State) -> dict[str, nn.Module]:
        self.unpacked(state)
        return {
            n: learner.agent.policy(state["groups", n]) for n, learner in self._learners.items()
        }

    def _view(self, state: State, batch: TensorDictBase, name: str, key: Key) -> TensorDictBase:
        """The group's transitions. If its loss reads the other groups, they play on greedily."""
        view, now, later = self._transitions(batch, name), [], []
        if self._learners[name].reads(STATE):
            for rows, whole in zip((view, view["next"]), self._global_states(batch), strict=True):
                rows[STATE] = whole.unsqueeze(-2).expand(*view[PRESENT].shape[:-1], -1)
        if not (self._learners[name].reads(OTHERS) and self._team.groups[name].others):
            return view
        for other in (other for other in self._players if other != name):
            rows, theirs = self._transitions(batch, other), state.get(("groups", other), None)
            move = self._players[other].act(theirs, rows["next"], self._key_of(other, key), False)
            now.append(_flat(rows, rows["action"]))
            later.append(_flat(rows["next"], move.action))
        return view.update({OTHERS: torch.cat(now, -1), ("next", OTHERS): torch.cat(later, -1)})

    def _global_states(self, batch: TensorDictBase) -> list[Tensor]:
        """Before each step, and after it."""
        if size := self._team.state:
            return [
                entry(batch, key, (size,)).float() for key in [(OWN_STATE,), ("next", OWN_STATE)]
            ]
        before = [self._transitions(batch, name) for name in self._players]
        return [
            torch.cat([*map(_flat, groups)], -1) for groups in (before, [x["next"] for x in before])
        ]

    def _transitions(self, batch: TensorDictBase, name: str) -> TensorDictBase:
        group, rows = self._team.groups[name], _seen(batch, name, self._team.groups[name])
        shape = group.action.shape or ()
        if (name, "action") in batch:
            rows["action"] = entry(batch, (name, "action"), shape)
        else:
            joint = entry(batch, ("action",), self._team.action.shape or ())
            rows["action"] = joint[..., self._team.columns[name]].unflatten(-1, shape)
        after = {
            key: entry(batch, ("next", name, key), group.outcome_shape)
            for key in ("reward", "done", "terminated")
        }
        after |= _observed(batch, ("next", name), group)
        # An agent that was only cut off is still there for the value of the next observation.
        after[PRESENT] = (rows[PRESENT] & ~after["terminated"].bool()) | ~after["done"].bool()
        if self.traits.experience.on_policy and DONE in batch:  # as when a run cuts it off
            after["done"] = after["done"].bool() | entry(batch, DONE, (1,)).bool().unsqueeze(-2)
        rows["next"] = after
        kept = self._learners[name].kept if name in self._learners else []
        rows.update({key: batch[name, *key] for key in kept if (name, *key) in batch})
        return rows.exclude("is_init").update(batch.select("priority_weight", strict=False))

    def _key_of(self, name: str, key: Key) -> Key:
        return random.fold_in(random.check(key), list(self._players).index(name))

    def _label(self, metric: str, group: str) -> str:
        return f"{metric}/{group}" if len(self._players) > 1 else metric


class TeamPolicy(TensorDictModuleBase):  # type: ignore[misc]
    """Reads (group, "observation"), and (group, "done") if it is there, for every group."""

    def __init__(self, players: Mapping[str, Player], modules: dict[str, nn.Module]) -> None:
        super().__init__()
        self.players, self.names = players, list(modules)
        self.policies = nn.ModuleList(modules.values())
        self.in_keys = [(name, "observation") for name in players]
        learners = {n: x for n, x in players.items() if isinstance(x, GroupAgent)}
        self.out_keys = [*((name, "action") for name in players), "action"]
        self.out_keys += [(name, *key) for name, x in learners.items() for key in x.kept]

    @property
    def data(self) -> TensorDictBase:
        """The weights. A stock `Collector` asks whatever it is updated from for this."""
        return TensorDict.from_module(self).data

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        def choose(name: str, seen: TensorDictBase) -> Tensor:
            playing = self.players[name]
            if isinstance(playing, GroupAgent):
                move = playing.move(None, self.policies[self.names.index(name)](playing.view(seen)))
                tensordict.update({(name, *path): x for path, x in move.kept.items()})
                return move.action
            key = torch.zeros((), dtype=torch.int64, device=seen[PRESENT].device).random_()
            return playing.act(None, seen, key, explore=False).action

        return _with_actions(tensordict, self.players, choose)


class MaskedTeamPolicy(TeamPolicy):
    """For use without our environments, which apply the masks: the highest score is allowed."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        step = super().forward(tensordict)
        for name in (name for name, playing in self.players.items() if playing.group.each.masked):
            step[name, "action"] = torch.where(step[name, MASK].bool(), step[name, "action"], -1.0)
        return step


def _with_actions(
    step: TensorDictBase,
    players: Mapping[str, Player],
    choose: Callable[[str, TensorDictBase], Tensor],
) -> TensorDictBase:
    for name, playing in players.items():
        step[name, "action"] = choose(name, _seen(step, name, playing.group))
    step["action"] = torch.cat([step[name, "action"].flatten(step.ndim) for name in players], -1)
    return step


def _seen(data: TensorDictBase, name: str, group: Group) -> TensorDictBase:
    """One group's part of an observation."""
    seen = TensorDict(_observed(data, (name,), group), data.batch_size)
    if (name, "done") in data:
        seen[PRESENT] = ~entry(data, (name, "done"), group.outcome_shape).bool()
    else:
        shape = (*data.batch_size, *group.outcome_shape)
        seen[PRESENT] = seen["observation"].new_ones(shape, dtype=torch.bool)
    if MASK in seen:  # a final observation often allows nothing
        seen[MASK] = seen[MASK].masked_fill(~seen[PRESENT], 1)
    return seen.update(data.select("is_init", strict=False))


def _observed(data: TensorDictBase, prefix: tuple[str, ...], group: Group) -> dict[str, Tensor]:
    return {key: entry(data, (*prefix, key), space.shape) for key, space in group.observed.items()}


def _flat(seen: TensorDictBase, *action: Tensor) -> Tensor:
    """A group's observations and actions as one row of numbers, with zeros for the absent."""
    parts = [x.reshape(*seen[PRESENT].shape[:-1], -1) for x in (seen["observation"], *action)]
    return torch.where(seen[PRESENT], torch.cat([as_floats(x) for x in parts], -1), 0.0).flatten(-2)


def _team_spaces(env: EnvLike | Spaces) -> TeamSpaces:
    spaces = spaces_of(env)
    if not isinstance(spaces, TeamSpaces):
        raise InputError("A team needs a PettingZoo environment, such as mpe2:simple_spread_v4.")
    return spaces
