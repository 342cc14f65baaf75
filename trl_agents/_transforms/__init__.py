"""From modules to pure functions, and from pure functions to fast ones.

This is the only package that may touch private names of torch, TorchRL or tensordict.
"""
