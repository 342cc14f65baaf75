"""From a Python function to a graph of plain operations with no mutation."""
