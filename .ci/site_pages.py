"""MkDocs hooks: the site's front page is the README, and its reference lists the public names."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

import trl_agents
from trl_agents._base.naming import SHIPPED_RECIPES

ROOT = Path(__file__).parents[1]
REFERENCE = """# Reference

Every public name, as in `import trl_agents as ta`. The ready-made agents come last. Each is called
as in `ta.dqn(env, **settings)`, with [these settings](settings.md).
"""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (ROOT / "README.md").read_text("utf-8")
    front = re.sub(r"\]\((docs/)?", lambda link: "](" if link[1] else "](../", readme)
    files.append(File.generated(config, "index.md", content=front))
    names = sorted(trl_agents.__all__, key=lambda name: (name in SHIPPED_RECIPES, name.lower()))
    files.append(
        File.generated(config, "reference.md", content=REFERENCE + "".join(map(_entry, names)))
    )
    return files


def _entry(name: str) -> str:
    # A recipe's function isn't called as it is written.
    options = "\n    options: {show_signature: false}" if name in SHIPPED_RECIPES else ""
    return f"\n::: trl_agents.{name}{options}\n"


def on_page_markdown(markdown: str, **_: object) -> str:
    """Source files aren't part of the site, so a link to one becomes its path."""

    def as_path(link: re.Match[str]) -> str:
        text, path = link.groups()
        if not (ROOT / path).exists():
            raise PluginError(f"A page links to {path}, which isn't there.")
        return f"`{path}`" if path.endswith(text.strip("`/")) else f"{text} (`{path}`)"

    return re.sub(r"\[([^\]]+)\]\(\.\./([^)]+)\)", as_path, markdown)
