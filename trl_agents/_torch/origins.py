"""Follows each NaN and infinity, element by element, from the operation that gave it.

Many are harmless, as in a mask or the unused branch of a `where`. So nothing is reported until
somebody asks where the values in a certain tensor came from.
"""

import itertools
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trl_agents._base.errors import innermost
from trl_agents._torch import context, private, schemas, tree
from trl_agents._torch.private import OpOverload, TorchDispatchMode, pytree

_PLUMBING = tuple(str(Path(file).parent / "_")[:-1] for file in (torch.__file__, __file__))
_HARMLESS = 0.5  # which nearly every function takes
_HUGE = 1e15
_MOST_COPIED = 2**20  # numbers. A table that is written in place may have far more.

Call = tuple[Sequence[Any], dict[str, Any]]
Place = tuple[str, list[tuple[str, int]]]  # the part of the computation, and the stack


@dataclass(frozen=True)
class Origin:
    """Where values that aren't finite began.

    Attributes:
        operation: None if they were there before the first operation.
        entry: Then, which of the given tensors held them, if any.
        cause: Of the infinity from which the operation made NaN.
        overflow: Whether the operation's inputs were merely too large.
    """

    is_nan: bool
    operation: str | None = None
    part: str = ""
    line: str = ""
    entry: tree.Path | None = None
    cause: "Origin | None" = None
    overflow: bool = False

    @property
    def chain(self) -> list["Origin"]:
        """From the first cause to this one."""
        return [*(self.cause.chain if self.cause else ()), self]


class Origins(TorchDispatchMode):
    """While active, it notes the origin of each value that isn't finite.

    Args:
        given: The tensors that the computation starts from.
        part: Names what is being computed now.
    """

    def __init__(self, given: Mapping[tree.Path, Tensor], part: Callable[[], str]) -> None:
        super().__init__()
        self._entries = {id(x.untyped_storage()): path for path, x in given.items()}
        self._part = part
        self._origins: list[Origin] = [Origin(True)]  # a tag is an index, and 0 is no tag
        self._tags = WeakIdKeyDictionary()  # for each storage, so that views share them
        self._places: dict[int, Place] = {}  # of autograd's nodes, by their numbers

    def __enter__(self) -> Self:
        self._caller, self._next_node = sys._getframe(1), private.next_autograd_number()
        return super().__enter__()

    def first_in(self, tensors: Mapping[str, Tensor]) -> tuple[str, Origin] | None:
        """The oldest origin of what isn't finite in these tensors, and a tensor that it reached."""
        with context.outside_transforms():
            found = [(name, k) for name, x in tensors.items() for k in _in([self._bad_tags(x)])]
        first = min(found, key=lambda pair: self._age(pair[1]), default=None)
        return first and (first[0], self._origins[first[1]])

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        call = args, kwargs or {}
        self._note_node(func)
        if func.is_view and func is not torch.ops.aten.lift_fresh.default:
            return func(*call[0], **call[1])
        inputs, written = _floats(call), _written(func, call)
        # An operation in place destroys the evidence.
        tags = [self._bad_tags(x) for x in inputs] if written else None
        keeps = tags and (_in(tags) or all(x.numel() <= _MOST_COPIED for x in written))
        before = _replaced(call, [x.clone() for x in inputs]) if keeps else call
        result = func(*call[0], **call[1])
        outputs = written or _floats(result)
        if "empty" in func.__name__:  # whatever that memory held means nothing
            for output in outputs:
                output.zero_()
        elif not all(map(is_finite, outputs)):
            if func.is_view:  # a constant, as from `torch.tensor`
                before, tags = ((), {}), []
            tags = [self._bad_tags(x) for x in inputs] if tags is None else tags
            self._tag(func, before, tags, outputs)
        return result

    def _tag(
        self, func: OpOverload, call: Call, tags: list[Tensor | None], outputs: list[Tensor]
    ) -> None:
        """An input is to blame for the results that it spoils with the others made harmless."""
        suspects = sorted(_in(tags), key=lambda k: (not self._origins[k].is_nan, self._age(k)))
        left = [~x.isfinite() for x in outputs]
        found = [torch.zeros_like(x, dtype=torch.int32) for x in outputs]
        for suspect in [0, *suspects]:
            alone = _with_only(suspect, func, call, tags) if suspects else outputs
            for k, x in enumerate(outputs):
                if suspect == [0, *suspects][-1]:
                    spoiled = left[k]
                elif alone:
                    spoiled = left[k] & ~alone[k].isfinite() & (alone[k].isnan() == x.isnan())
                else:
                    continue
                left[k] = left[k] & ~spoiled
                for is_nan in (False, True):
                    if (places := spoiled & (x.isnan() == is_nan)).any():
                        found[k][places] = self._descendant(suspect, is_nan, func, call, places)
            if not any(x.any() for x in left):
                break
        for output, new in zip(outputs, found, strict=True):
            self._write(self._shadow(output), new)

    def _descendant(
        self, tag: int, is_nan: bool, func: OpOverload, call: Call, places: Tensor
    ) -> int:
        """The tag of what `func` made of values with `tag`."""
        if tag and (self._origins[tag].is_nan or not is_nan):
            return tag
        name, (part, stack) = func.overloadpacket.__name__.strip("_"), self._place()
        name = "torch.tensor" if func.is_view else name
        if (node := private.current_autograd_node()) is not None:
            forward = re.sub(r"Backward\d*", "", node.name())
            operation = f"the gradient of {re.sub(r'(?<=[a-z])(?=[A-Z])', '_', forward).lower()}"
        else:
            operation = name + _operands(func, call, places)
        frames = [traceback.FrameSummary(file, line, "") for file, line in reversed(stack)]
        is_huge = any((x.isfinite() & (x.abs() > _HUGE)).any() for x in _floats(call))
        return self._added(
            Origin(
                is_nan,
                operation,
                part,
                innermost(frames) if frames else "an unknown line",
                cause=self._origins[tag] if tag else None,
                overflow=is_huge or name.startswith("exp"),
            )
        )

    def _age(self, tag: int) -> tuple[bool, int]:
        """Lower for older ones. Values that were there before only get a tag once they are used."""
        return self._origins[tag].chain[0].entry is None, tag

    def _added(self, origin: Origin) -> int:
        self._origins.append(origin)
        return len(self._origins) - 1

    def _bad_tags(self, tensor: Tensor) -> Tensor | None:
        """The tags of its values that aren't finite, and 0 elsewhere. None if all are finite."""
        return None if is_finite(tensor) else self._tagged(tensor) * ~tensor.isfinite()

    def _tagged(self, tensor: Tensor) -> Tensor:
        """Its tags, once those values that no operation gave have some too."""
        tags, entry = self._shadow(tensor), self._entries.get(id(tensor.untyped_storage()))
        for is_nan, places in ((False, tensor.isinf()), (True, tensor.isnan())):
            if (places := places & (tags == 0)).any():
                self._write(
                    tags, tags.masked_fill(places, self._added(Origin(is_nan, entry=entry)))
                )
        return tags

    def _shadow(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        by_type, size = self._tags.setdefault(storage, {}), storage.nbytes() // tensor.itemsize
        if len(by_type.get(tensor.dtype, ())) != size:
            by_type[tensor.dtype] = torch.zeros(size, dtype=torch.int32, device=tensor.device)
        whole: Tensor = by_type[tensor.dtype]
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    @staticmethod
    def _write(shadow: Tensor, tags: Tensor) -> None:
        once = tuple(slice(None if stride else 1) for stride in shadow.stride())  # if expanded
        shadow[once] = tags[once]

    def _note_node(self, func: OpOverload) -> None:
        """Autograd numbers its nodes, and has just made that of this operation."""
        following = private.next_autograd_number()
        if following != self._next_node:
            self._places[following - 1], self._next_node = self._place(), following
            if func._schema.is_mutable:  # writing into a view makes one more node, afterwards
                self._places[following] = self._place()

    def _place(self) -> Place:
        """Of the present operation or, in a backward pass, of the one that it differentiates."""
        frames = traceback.walk_stack(sys._getframe())
        inside = itertools.takewhile(lambda pair: pair[0] is not self._caller, frames)
        stack = [(frame.f_code.co_filename, line) for frame, line in inside]
        stack = [(file, line) for file, line in stack if not file.startswith(_PLUMBING)]
        if (node := private.current_autograd_node()) is None:
            return self._part(), stack
        part, forward = self._places.get(node._sequence_nr(), (self._part(), []))
        is_written_in_python = isinstance(node, torch.autograd.function.BackwardCFunction)
        return part, stack if is_written_in_python else forward


def is_finite(tensor: Tensor) -> bool:
    # A sum is quick and takes no memory, but it may overflow.
    return math.isfinite(tensor.detach().sum()) or bool(tensor.isfinite().all())


def _is_float(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.layout == torch.strided
        and not (context.is_fake(value) or value.is_meta or value._is_zerotensor())
    )


def _floats(nest: object) -> list[Tensor]:
    return list(filter(_is_float, pytree.tree_leaves(nest)))


def _in(tags: Iterable[Tensor | None]) -> set[int]:
    return {k for x in tags if x is not None for k in x.unique().tolist()} - {0}


def _written(func: OpOverload, call: Call) -> list[Tensor]:
    return _floats(schemas.written(func, *call))


def _replaced(call: Call, floats: Iterable[Tensor]) -> Call:
    new = iter(floats)
    return pytree.tree_map(lambda x: next(new) if _is_float(x) else x, call)


def _with_only(
    suspect: int, func: OpOverload, call: Call, tags: list[Tensor | None]
) -> list[Tensor] | None:
    """The outputs if, of the inputs that aren't finite, there were only those with this tag."""
    inputs = [
        x.clone() if own is None else x.masked_fill((own != 0) & (own != suspect), _HARMLESS)
        for x, own in zip(_floats(call), tags, strict=True)
    ]
    call = _replaced(call, inputs)
    try:
        result = func(*call[0], **call[1])
    except RuntimeError:  # it takes only certain matrices, say
        return None
    return _written(func, call) or _floats(result)


def _operands(func: OpOverload, call: Call, places: Tensor) -> str:
    """Those at the first of `places`, if the operation works element by element."""
    if torch.Tag.pointwise not in func.tags:
        return ""
    first = tuple(places.nonzero()[0].tolist())
    values = (x.expand(places.shape)[first].item() if torch.is_tensor(x) else x for x in call[0])
    return f"({', '.join(f'{x:.3g}' if isinstance(x, float) else str(x) for x in values)})"
