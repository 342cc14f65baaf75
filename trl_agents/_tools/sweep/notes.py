"""What a sweep writes down before it trains, so that a restart takes the same course."""

import hashlib
import json
from pathlib import Path
from typing import Any

from trl_agents._base.errors import InputError, summary
from trl_agents._store.files import replacing


def digest(identity: object) -> str:
    text = json.dumps(identity, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def write_note(path: Path, note: object) -> None:
    with replacing(path) as file:
        file.write_text(json.dumps(note), "utf-8")


def read_note(path: Path) -> Any:
    try:
        return json.loads(path.read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Can't read the sweep's {path} ({summary(error)}). Restore it, or delete it to have "
            "its trials planned again."
        ) from error
