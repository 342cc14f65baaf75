"""The largest sizes and counts that are accepted. docs/limits.md states them.

Each lies well above real use, and is there to catch a slip before it fills the machine.
"""

MEMBERS = 100_000  # of a population
TRIALS = 100_000  # of a sweep
ROWS = 10_000_000  # of a batch, a rollout or the environments
WIDTH = 1_000_000  # of a layer
LIST = 1_000  # values in one setting, such as layers
NESTING = 100  # of lists and tables in a file or a setting
N_STEP = 10_000
STEPS_IN_A_ROW = 1_000_000  # of an optimizer, with no chance between them to stop or save
EPISODES = 1_000_000  # of an evaluation
PROCESSES = 1_024  # or threads
ENTITIES = 1_000  # of each kind, in a shipped environment
IMAGE_SIDE = 8_192
