"""The parts that agents are made of. Each is pure, and keeps its numbers in the state."""
