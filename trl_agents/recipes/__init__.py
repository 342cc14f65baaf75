"""The shipped agents. Each file is one recipe, and uses only public names, so it can be copied."""

import importlib

from trl_agents._base.errors import InputError
from trl_agents._base.naming import SHIPPED_RECIPES, agent_name, imported
from trl_agents._recipe.recipe import Recipe

__all__: list[str] = []

_SHIPPED = {
    name: getattr(importlib.import_module(f"{__name__}.{name}"), name) for name in SHIPPED_RECIPES
}


def find_recipe(given: str) -> Recipe:
    """A shipped recipe by its name, or a user's by module:function."""
    name = agent_name(given)
    found = _SHIPPED.get(name) or imported(name, "recipe")
    if not isinstance(found, Recipe):
        raise InputError(f"{name} is not a recipe, so it isn't called. Put @ta.recipe above it.")
    return found
