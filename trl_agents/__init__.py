"""TorchRL's losses as pure functions that compile and vmap.

What `__all__` lists is public. Modules and attributes that start with an underscore are not.
"""

import os

import lazy_loader

from trl_agents._base.garbage import rarely_collecting

__version__ = "0.1.0"

# In a clone, `losses` is a link to the top-level folder, but Git on Windows makes a file of it.
if not os.path.isdir(os.path.join(__path__[0], "losses")):
    __path__.append(os.path.dirname(__path__[0]))

# Names load on first use, so that the command line can answer --help without importing torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = rarely_collecting()(__getattr__)
