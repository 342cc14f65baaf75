"""TorchRL's modules and losses as pure functions, and every patch of TorchRL."""

from trl_agents._python_state.code_names import only_calls

only_calls(__name__)
