"""Environments, memory and the training loop. All mutation lives here."""
