"""`compose`: checks that the parts fit, and joins them."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs.utils import ExplorationType, set_exploration_type
from torchrl.modules import (
    AdditiveGaussianModule,
    EGreedyModule,
    FlowMatchingPolicy,
    OneStepPolicy,
    OrnsteinUhlenbeckProcessModule,
    set_recurrent_mode,
)
from torchrl.modules.models.exploration import ConsistentDropoutModule, gSDEModule
from torchrl.objectives import HardUpdate, SoftUpdate

from trl_agents._agent.acting import Acting
from trl_agents._agent.agent import Agent
from trl_agents._agent.batches import BatchFormat
from trl_agents._agent.composed import Composed
from trl_agents._agent.normalization import Normalizer
from trl_agents._agent.recurrent import discovery
from trl_agents._agent.recurrent.recurrence import Recurrence
from trl_agents._agent.update.advantages import Advantages
from trl_agents._agent.update.learning import Learning
from trl_agents._agent.update.phase import Phase
from trl_agents._agent.update.phase_runner import PhaseRunner
from trl_agents._agent.update.stages import Stage, StageRunner
from trl_agents._agent.update.targets import TargetUpdate
from trl_agents._agent.update.torch_optimizers import is_torchs
from trl_agents._agent.weights import Initialization, Initializer, ModuleCopy
from trl_agents._base import trials
from trl_agents._base.errors import InputError, summary
from trl_agents._base.versions import naming_untested_torch
from trl_agents._bind.inventory import Inventory
from trl_agents._bind.noise import KeptNoise
from trl_agents._bind.torchrl_patches import own_modes
from trl_agents._envs.actions import Actions
from trl_agents._envs.source import EnvLike, spaces_of
from trl_agents._envs.spaces import Spaces
from trl_agents._envs.teams import STATE, TeamSpaces
from trl_agents._settings.fields import checked
from trl_agents._torch import generators
from trl_agents.explore import Exploration, Noise
from trl_agents.losses._stock_facts import advantage_key, mend_keys, takes_one_hot, time_axis
from trl_agents.optim import Optimizer, Tensors

_STOCK_EXPLORATION = (EGreedyModule, AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule)
_DRAWING_THEIR_INPUT = (FlowMatchingPolicy, OneStepPolicy)  # "noise", where it is missing
_NOISE_FROM_THE_ENV = (gSDEModule, ConsistentDropoutModule)


class Stages(nn.Module):
    """Stands for the loss of an agent that has none, and gives it its name."""


@naming_untested_torch()
def compose(
    *,
    env: EnvLike | Spaces | None = None,
    policy: TensorDictModuleBase,
    loss: nn.Module | None = None,
    weights: Initialization,
    updater: SoftUpdate | HardUpdate | None = None,
    optimizer: Optimizer | torch.optim.Optimizer | None = None,
    phases: Sequence[Phase | Stage] | None = None,
    explore: Exploration | None = None,
    normalize: bool = False,
    normalize_returns: bool = False,
    exploit: Literal["online", "target"] = "online",
    updater_every: int = 1,
    on_policy: bool | None = None,
    redraw: Sequence[nn.Module] = (),
) -> Agent:
    """Turn TorchRL objects into pure `init`, `act` and `update` functions.

    Args:
        env: Gives the spaces. None for an agent that learns from data alone.
        policy: Writes "action": a value of a Box, an index from 0, or a one-hot row. Each part of a
            Dict or Tuple goes under that key. A module in it, or in a critic, may carry a state
            under "next", as `GRUModule` does.
        loss: Any `LossModule` that holds the policy's weights. An update that is only stages
            needs none, and may have any module here, to hold its other networks.
        weights: "fresh" redraws all but the frozen ones through `reset_parameters`, under the key
            of `init`. "keep" takes them as they are now. A function is applied to copies of the
            modules, as by `Module.apply`, with torch's generator seeded from that key.
        updater: A stock `SoftUpdate` or `HardUpdate` of `loss`.
        optimizer: Short for one phase that trains every weight on every `loss*` output. One from
            `torch.optim` trains its own parameters.
        phases: The steps of an update, in order: each a `Phase` or a `Stage`.
        explore: One from `ta.explore`. A stochastic policy needs none.
        normalize: Standardise observations by the statistics of the batches seen so far.
        normalize_returns: Divide rewards by the deviation of the discounted returns so far.
        exploit: Whether greedy actions come from the policy or from its target.
        updater_every: Step the updater only on each `updater_every`-th update.
        on_policy: Whether `train` gives it fresh rollouts in place of replay. By default it does
            if the loss reads advantages.
        redraw: Modules whose weights are drawn for each seed although they are frozen, such as a
            random target network.

    Example:
        >>> from torchrl.objectives import DQNLoss, SoftUpdate
        >>> policy = ta.networks.q_actor("CartPole-v1", ta.networks.Trunk("CartPole-v1"))
        >>> loss = DQNLoss(policy, action_space="categorical")
        >>> agent = ta.compose(
        ...     env="CartPole-v1",
        ...     policy=policy,
        ...     loss=loss,
        ...     weights="fresh",
        ...     updater=SoftUpdate(loss, tau=0.01),
        ...     optimizer=ta.optim.adam(1e-3),
        ...     explore=ta.explore.epsilon_greedy(),
        ... )
    """
    if not isinstance(policy, TensorDictModuleBase):
        raise InputError(f"policy must be a TensorDictModule, not {type(policy).__name__}.")
    if (optimizer is None) == (not phases):
        raise InputError("Give either `optimizer` or `phases`.")
    phases = list(phases or [Phase(None, None, optimizer)])  # type: ignore[arg-type]
    for step in (x for x in phases if not isinstance(x, Phase | Stage)):
        raise InputError(f"phases holds ta.Phase and ta.Stage, not a {type(step).__name__}.")
    descends = any(isinstance(x, Phase) for x in phases)
    if loss is None and descends:
        raise InputError("An optimizer or a ta.Phase needs `loss`. Only stages can do without.")
    loss = Stages() if loss is None else loss
    if not isinstance(loss, nn.Module):
        raise InputError(f"loss must be a LossModule, not {type(loss).__name__}.")
    prepares = any(isinstance(x, Phase) or x.prepared for x in phases)
    if (normalize or normalize_returns) and not prepares:
        raise InputError(
            "No stage would get the normalised batch. Give prepared=True to the one that learns."
        )
    target_update = None if updater is None else TargetUpdate(updater)
    if updater is not None and updater.loss_module is not loss:
        raise InputError("The updater was made for another loss.")
    if env is None and (explore is not None or normalize):
        raise InputError("`explore` and `normalize` need `env`.")

    mend_keys(loss)
    inventory = Inventory(loss, policy)
    if descends:
        _check_policy_is_trained(inventory, policy)
    initializer = Initializer(inventory, policy, weights, redraw)
    spaces = None if env is None else spaces_of(env)
    if isinstance(spaces, TeamSpaces):
        raise InputError("Compose an agent for each of ta.groups(env), and join them with ta.team.")
    trial = ModuleCopy(policy, inventory).filled(initializer.kept)
    recurrence, acting_networks = (
        _recurrence(policy, inventory, initializer.kept, spaces) if spaces else (None, [])
    )
    actions = _actions_of(trial, spaces, recurrence) if spaces else None
    _check_action_form(loss, policy, actions)
    _check_exploration(explore, actions, policy)
    reads_state = STATE in getattr(loss, "in_keys", ())
    normalizer = Normalizer(spaces, reads_state) if spaces and normalize else None
    normalizer = normalizer if normalizer and normalizer.fields else None
    on_policy = advantage_key(loss) is not None if on_policy is None else on_policy
    if spaces and spaces.composite and (explore or not on_policy):
        raise InputError(
            "Dict and Tuple actions need a stochastic policy that learns from rollouts."
        )
    if normalize_returns and not hasattr(loss, "value_estimator"):
        raise InputError("normalize_returns needs a loss whose value estimator has the discount.")

    keeps_unclipped = on_policy and spaces is not None and spaces.any_continuous
    acted = recurrence if recurrence and recurrence.blanks else None
    states = [("next", *key) for key in acted.blanks] if acted else []
    out_keys = list(dict.fromkeys([*policy.out_keys, *states]))
    acting = Acting(actions, out_keys, explore, normalizer, keeps_unclipped, acted)
    noise = KeptNoise(inventory)
    steps = _runners(phases, loss, inventory, noise)
    shared = any(isinstance(x, Stage) or x.minibatches > 1 or x.fresh_advantages for x in phases)
    learning = Learning(
        loss=loss,
        inventory=inventory,
        steps=steps,
        target_update=target_update,
        updater_every=checked("updater_every", updater_every, int, low=1),
        batch_format=BatchFormat(loss, actions),
        normalizer=normalizer,
        on_policy=on_policy,
        estimating=None if advantage_key(loss) is None else Advantages(loss, inventory, shared),
        noise=noise,
        time_axis=time_axis(loss),
        recurrence=recurrence,
        acting_networks=acting_networks,
        scales_returns=normalize_returns,
    )
    greedy_names = _greedy_names(inventory, policy, exploit)
    return Composed(policy, acting, learning, initializer, greedy_names)


def _runners(
    steps: Sequence[Phase | Stage], loss: nn.Module, inventory: Inventory, noise: KeptNoise
) -> list[PhaseRunner | StageRunner]:
    runners: list[PhaseRunner | StageRunner] = []
    phases: list[str] = []
    stages: list[Stage] = []
    for step in steps:
        if isinstance(step, Stage):
            runners.append(StageRunner(step, len(stages), inventory))
            stages.append(step)
        else:
            name = "+".join(step.objectives) or "loss"
            phases.append(f"{name}_{len(phases)}" if name in phases else name)
            runners.append(PhaseRunner(step, phases[-1], loss, inventory, noise))
    stock = [x.optimizer for x in steps if isinstance(x, Phase) and is_torchs(x.optimizer)]
    if len(set(map(id, stock))) < len(stock):
        raise InputError(
            "Two phases have the same optimizer of torch's, but each phase keeps moments of its "
            "own. Make an optimizer for each, or one phase with both objectives."
        )
    names = ["explore", *phases]
    for stage in (stage for stage in dict.fromkeys(stages) if stage.init or stage.hyper):
        if stage.name in names:
            raise InputError(f"The name '{stage.name}' is taken. Give that stage another `name`.")
        names.append(stage.name)
    return runners


def _recurrence(
    policy: TensorDictModuleBase, inventory: Inventory, values: Tensors, spaces: Spaces
) -> tuple[Recurrence | None, list[nn.Module]]:
    """Also gives the networks that acting runs, and makes the modules read time when bound."""
    critics = [
        x for x in inventory.networks if x is not policy and discovery.is_recurrent(x, spaces)
    ]
    ensembles = [group.network for group in inventory.ensembles]
    modules: list[TensorDictModuleBase] = []
    acting_networks: list[nn.Module] = [policy]
    recurrence = Recurrence({}, {}, modules)
    for network in (policy, *critics):
        if not (
            new := [x for x in discovery.stateful_modules(network, spaces) if x not in modules]
        ):
            continue
        modules += new
        follows = network not in ensembles and discovery.only_observes(network, spaces)
        acting_networks += [network] * (follows and network is not policy)
        trial = ModuleCopy(network, inventory).filled(values)
        with trials.trial("Trying a recurrent network on blank observations"):
            blanks = discovery.blank_states(trial, _blank_observations(spaces), spaces)
        known = recurrence.blanks if follows or network is policy else recurrence.others
        known |= {key: x for key, x in blanks.items() if key not in recurrence.blanks}
    if not modules:
        return None, []
    discovery.check_keys_differ(modules)
    inventory.adapted = recurrence.reading_time
    return recurrence, acting_networks


def _blank_observations(spaces: Spaces) -> TensorDict:
    blank = {field.key: torch.ones(2, *field.shape, dtype=field.dtype) for field in spaces.fields}
    for field in spaces.fields:
        if hasattr(field.space, "start"):
            blank[field.key] = blank[field.key] * torch.as_tensor(field.space.start)
    return TensorDict(blank, [2])


@trials.trial("Trying the policy on blank observations")
def _actions_of(policy: nn.Module, spaces: Spaces, recurrence: Recurrence | None) -> Actions:
    """Find the form of the policy's actions, by trying it on two blank observations."""
    blank = _blank_observations(spaces)
    if recurrence and recurrence.blanks:
        blank = recurrence.recalled({}, blank)
    flows = [x for x in policy.modules() if isinstance(x, _DRAWING_THEIR_INPUT)]
    own = [key for flow in flows for key in flow.in_keys[1:]]
    written: Any = policy.out_keys
    own += [key[0] for key in written if isinstance(key, tuple)]  # a composite's parameters
    if unknown := [k for k in policy.in_keys if k not in own and k not in blank]:  # type: ignore[union-attr]
        for module in (x for x in policy.modules() if isinstance(x, _NOISE_FROM_THE_ENV)):
            raise InputError(
                f"{type(module).__name__} reads noise that a TorchRL environment keeps for each "
                "episode, which a pure agent doesn't do. Explore with NoisyLinear layers, which "
                "are redrawn from the key, or with ta.explore.ou."
            )
        offered = [field.key for field in spaces.fields] if spaces.masked else spaces.keys
        raise InputError(f"The policy reads {unknown}, but this environment gives {offered}.")
    mode = set_exploration_type(ExplorationType.DETERMINISTIC)
    with generators.private(), torch.no_grad(), own_modes(), mode, set_recurrent_mode(False):
        try:
            outputs = policy.eval()(blank)
        except Exception as error:
            cause = summary(error.__cause__ or error)
            raise InputError(
                f"The policy fails on observations of {spaces.observation}: {cause}"
            ) from error
    found = {field.key: outputs.get(field.key, None) for field in spaces.action_fields}
    for key in (key for key, x in found.items() if not isinstance(x, torch.Tensor)):
        wanted = key if key[1:] else key[0]
        raise InputError(f"The policy must write {wanted!r}, but it writes {policy.out_keys}.")
    for name in {"action_value", "logits"} & set(outputs.keys()):
        width = outputs[name].shape[-1]
        if isinstance(spaces.action, Discrete) and width != spaces.action.n:
            raise InputError(f"The policy's '{name}' has {width} entries, for {spaces.action}.")
    return Actions.of(spaces, [(tuple(x.shape[1:]), x.dtype) for x in found.values()])


def _check_policy_is_trained(inventory: Inventory, policy: nn.Module) -> None:
    names = [inventory.name_of(weight) or "" for weight in policy.parameters()]
    if names and not any(name in inventory.of_loss for name in names):
        raise InputError("The loss holds none of the policy's weights, so it can't train them.")


def _check_action_form(loss: nn.Module, policy: nn.Module, actions: Actions | None) -> None:
    """A stock loss multiplies by an index that it takes for a one-hot row, without a word."""
    expected = takes_one_hot(loss)
    if actions is None:
        form = getattr(policy, "action_space", None)
        given = form == "one_hot" if form in ("one_hot", "categorical") else None
    else:
        space = actions.spaces.action
        given = actions.one_hot if isinstance(space, Discrete) and space.n > 1 else None
    if None not in (expected, given) and expected != given:
        forms = {True: "one_hot", False: "categorical"}
        raise InputError(
            f"The loss expects {forms[not given]} actions, and the policy gives "
            f"{forms[bool(given)]} ones. Make the loss with action_space='{forms[bool(given)]}'."
        )


def _check_exploration(
    explore: Exploration | None, actions: Actions | None, policy: nn.Module
) -> None:
    for module in policy.modules():
        if isinstance(module, _STOCK_EXPLORATION):
            raise InputError(
                f"{type(module).__name__} anneals only when its step() is called, which a pure "
                "agent can't do. Leave it out, and pass `explore` from ta.explore."
            )
    if explore is not None and not isinstance(explore, Exploration):
        raise InputError(
            f"explore must be a ta.explore.Exploration, not a {type(explore).__name__}."
        )
    if isinstance(explore, Noise) and actions is not None and not actions.continuous:
        raise InputError(
            f"Noise needs Box actions, not {actions.spaces.action}. Use ta.explore.epsilon_greedy."
        )


def _greedy_names(inventory: Inventory, policy: nn.Module, exploit: str) -> dict[str, str]:
    """For each of the policy's tensors that greedy play replaces, the name of its stand-in."""
    if exploit == "online":
        return {}
    if exploit != "target":
        raise InputError(f"exploit is 'online' or 'target', not {exploit!r}.")
    targets = {source.name: name for name, source in reversed(inventory.sources.items())}
    names = {inventory.name_of(x) for x in (*policy.parameters(), *policy.buffers())}
    if names.isdisjoint(targets):
        raise InputError("exploit='target' needs a target of the policy, such as delay_actor=True.")
    return {name: target for name, target in targets.items() if name in names}
