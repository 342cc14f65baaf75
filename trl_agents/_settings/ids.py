"""What an environment's id stands for. Gymnasium is imported only if its registry has to say."""

import contextlib
import importlib
import re

PURE = "pure/"  # starts the id of a shipped pure environment
GYMNAX = "gymnax/"


def is_atari(env: str) -> bool:
    if env.startswith(("ALE/", "ale_py:")) or re.search(r"NoFrameskip(-|$)", env):
        return True
    if not re.fullmatch(r"[A-Z][A-Za-z]+(-v[04])?", env):  # as older ids are: Pong-v4
        return False
    from gymnasium import registry

    if with_version(env) not in registry:
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")
    spec = registry.get(with_version(env))
    return (
        spec is not None
        and spec.entry_point == "ale_py.env:AtariEnv"
        and spec.name.lower() == str(spec.kwargs.get("game")).replace("_", "")  # not the user's
    )


def has_sticky_actions(env: str) -> bool:
    """Whether it is an Atari game whose emulator repeats actions at random."""
    return is_atari(env) and not with_version(env).endswith("-v4")


def is_minatar(env: str) -> bool:
    if env.startswith(GYMNAX):
        return env.endswith("-MinAtar")
    return env.rpartition(":")[2].startswith("MinAtar/")


def is_mujoco(env: str) -> bool:
    """Whether it is one of Gymnasium's own, or our twin of one."""
    from gymnasium import registry

    spec = registry.get(with_version(env.removeprefix(PURE)))
    return spec is not None and str(spec.entry_point).startswith("gymnasium.envs.mujoco")


def with_version(env: str) -> str:
    """The id that `gymnasium.make` takes `env` for: the latest version, if it names none."""
    module, _, name = env.rpartition(":")
    if re.search(r"-v\d+$", name):
        return name
    from gymnasium import registry

    if module:
        with contextlib.suppress(Exception):  # making the environment says what is wrong
            if hasattr(importlib.import_module(module), name):  # a class, not an id
                return name
    versions = [
        spec.version
        for key, spec in registry.items()
        if spec.version is not None and key == f"{name}-v{spec.version}"
    ]
    return f"{name}-v{max(versions)}" if versions else name
