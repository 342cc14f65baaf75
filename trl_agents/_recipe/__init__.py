"""The `recipe` decorator, which gives a function that builds an agent its settings."""
