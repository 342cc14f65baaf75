"""The random streams that are taken from a key. Seeded and stored runs depend on these numbers."""

# A member's key is split into one for each of these, in this order.
OF_A_MEMBER = ACT, WARM_UP, SAMPLE, UPDATE, ENVS = range(5)

# The rest are folded into a key. They are negative, as a module's own draws count up from 0.
# Into a key that a user's function is given, for what it draws from torch without that key:
IMPLICIT = -1
# Into the key of an episode, where its steps count up from 1:
ADAPT = -1
# Into the key of `act`:
EXPLORATION = -1
# Into the key of a phase's epochs:
SHUFFLE = -1
# Into the key of an update:
ADVANTAGES = -2
STAGES = -3
OPTIMIZER = -4
RECURRENT_STATES = -5
# Into the key of a step that redraws noisy layers:
LAYER_NOISE = -5
