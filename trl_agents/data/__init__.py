"""Parts for learning from data, and for learning which data to learn from."""

from trl_agents._datasets.images import load_images
from trl_agents.data._classifiers import RewriteEnv, SamplerEnv
from trl_agents.data._rewriter import rewriter

__all__ = ["RewriteEnv", "SamplerEnv", "load_images", "rewriter"]
