"""One checkpoint: a safetensors file whose header holds JSON facts and a checksum."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trl_agents._base.errors import InputError
from trl_agents._settings.config import FORMAT
from trl_agents._store.files import replacing
from trl_agents._torch import tree

_HEADER = "trl_agents"
_DAMAGE = (SafetensorError, ValueError, KeyError, TypeError, RuntimeError)


class DamagedError(InputError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    tensors: tree.Nest
    facts: dict[str, Any]  # JSON values
    format: int = FORMAT  # of the file that it was read from

    def write(self, path: Path) -> None:
        flat = {
            "/".join(quote(name, safe="+") for name in names): tensor.detach().cpu().contiguous()
            for names, tensor in tree.by_path(self.tensors).items()
        }
        header = {
            "format": FORMAT,
            "facts": self.facts,
            "sha256": _digest(self.facts, flat.items()),
        }
        with replacing(path) as partial:
            partial.touch()
            usual = partial.stat().st_mode  # safetensors would let only the owner read it
            save_file(_unshared(flat), partial, {_HEADER: json.dumps(header, sort_keys=True)})
            partial.chmod(usual)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[_HEADER])
                if header["format"] > FORMAT:
                    raise InputError(
                        f"{path} has format {header['format']}, and this version of trl-agents "
                        f"reads formats up to {FORMAT}. Upgrade trl-agents."
                    )
                flat = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if header["format"] < 1 or header["sha256"] != _digest(header["facts"], flat.items()):
                raise DamagedError(f"{path} is damaged: its checksum doesn't match.")
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"Can't read {path}: {error.strerror or error}.") from error
        except _DAMAGE as error:
            raise DamagedError(f"{path} is damaged, or is no checkpoint ({error}).") from error
        leaves = {tuple(map(unquote, name.split("/"))): x for name, x in flat.items()}
        return cls(tree.from_paths(leaves.items()), header["facts"], header["format"])

    @staticmethod
    def read_header(path: Path) -> "Checkpoint | None":
        """Without its tensors, so unchecked. None where `read` would say what is wrong."""
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[_HEADER])
            sound = header["format"] <= FORMAT and isinstance(header["facts"]["settings"], dict)
            return Checkpoint({}, header["facts"], header["format"]) if sound else None
        except (OSError, *_DAMAGE):
            return None


def _digest(facts: object, tensors: Iterable[tuple[str, Tensor]]) -> str:
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for name, tensor in sorted(tensors, key=lambda entry: entry[0]):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that overlap, and a pure update may return one tensor twice."""
    seen: set[int] = set()
    result = {}
    for name, tensor in tensors.items():
        result[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    return result
