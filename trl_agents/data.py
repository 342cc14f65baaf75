"""Parts for learning from data, and for learning which data to learn from."""

from trl_agents._agents.rewriter import rewriter
from trl_agents._envs.classifiers import RewriteEnv, SamplerEnv
from trl_agents._envs.images import load_images

__all__ = ["RewriteEnv", "SamplerEnv", "load_images", "rewriter"]
