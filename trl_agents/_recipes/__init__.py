"""The shipped agents. Each file is one recipe, and uses only public names, so it can be copied."""
