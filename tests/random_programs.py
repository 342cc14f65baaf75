"""Seeded programs of views, writes, indexing, scatters, reductions, products, types and scans.

A program is the source of a generator that yields its scans, so that many can share each loop, and
so one compile. Its floats are small whole numbers: no rounding can tip a comparison or an index.
"""

import itertools
import random
import re
from dataclasses import dataclass

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

MEMBERS = 3
EXACT = {torch.float64: 2**30, torch.float32: 2**18, torch.float16: 2**11, torch.bfloat16: 2**8}
TYPES = ["float32", "float32", "float64", "int64", "int64", "int32", "int16", "uint8", "bool"]

# X is any value, Y another of its shape, and Z one of its shape and type. W is X's, cut by S.
# D is an axis of X, N its length, and K a place on it. P permutes the axis, and J indexes it with
# repeats. Q and R are those in X's shape. S is a slice, C a small number, and T a type.
VIEWS = """
X.transpose(0, D); X.movedim(D, 0); X[S]; X[..., S]; X[1:]; X[:-1]; X.select(D, K); X.unsqueeze(D)
X.flatten(); X.reshape(-1, N); X.expand(2, *X.shape); X.diagonal(); X.detach()
X.chunk(2, D)[-1]; X.unbind(D)[K]; X.narrow(D, 1, N - 1); X.squeeze(); X.view(X.shape)
"""
MOVES = """
X.clone(); X.contiguous(); X.roll(C); X.roll(C, D); X.flip(D); X.mT.reshape(X.shape); X.tril()
torch.cat([X, Z], D); torch.stack([X, Z], D); torch.cat([X[1:], Z[:1]]); X.repeat_interleave(2, D)
F.pad(X, (1, -1)); F.pad(X, (0, 2), value=1); X.sort(dim=D, stable=True)[0]; X.cumsum(D)
X.unfold(D, 2, 1) * 2; X[...].repeat(2, *[1] * X.ndim); X.diag_embed(); X.unfold(D, 2, 3) + 1
torch.zeros_like(X); torch.full_like(X, 1); torch.arange(N) * C; torch.tensor([1.0, 2.0]); X * 1
"""
ARITHMETIC = """
X + Y; X - Y; X * Y; X + C; X * C; -X; X.abs(); X.relu(); X.maximum(Y); X.clamp(-2, 3); X.sign()
X > Y; X == C; torch.where(Y > 0, X, Z); X.masked_fill(Y > 0, 1); X & Y; X ^ Y; ~X; X % 3
X // (Y.abs() + 1); X % (Y * 2 + 1); X.fmod(Y * 2 + 1); X.div(Y * 2 + 1, rounding_mode="trunc")
X.long().to(T); (X > 0).to(T); X.float(); X.double(); X.half(); X.bfloat16(); X + 0; X * 1 >> 1
(X.long() + torch.arange(X.shape[-1])) * 6364136223846793005 % 1000; X - X.amax(D, True)
"""
INDEXING = """
X.movedim(D, 0)[P]; X.movedim(D, -1)[..., J - 1]; X.index_select(D, J); X.gather(D, R); X.take(J)
X.gather(D, Q); F.one_hot(J, N); X.movedim(D, 0)[J[0]].clone(); X.argsort(dim=D, stable=True)
X.scatter(D, Q, Z); X.scatter_add(D, R, Z); X.scatter_reduce(D, R, Z, "amax"); X.index_add(D, J, Z)
X.index_copy(D, P, Z); X.index_fill(D, J[:1], 1); X.index_put((P0,), Z); X.index_put((P0,), X)
X.index_put((J0,), Z, accumulate=True); X.index_put((P0[:1],), Z[:1]); X.index_put((P0,), X.flip(0))
X.select_scatter(Z.select(D, 0), D, K); X.slice_scatter(Z[:-1], 0, 1)
"""
REDUCTIONS = """
X.sum(); X.sum(D); X.sum(D, True); X.amax(D); X.amin(); X.argmax(D); X.min(D)[1]; X.any(D); X.all()
X.count_nonzero(D); X.sign().prod(D); X.sum(D, True).expand(X.shape); X.cummax(D)[0]
X @ Z.mT; X.mT @ Z; X @ (Z.mT @ X).sign(); F.linear(X, Z, Z[:, 0]); X @ Z[0]; X[:1] @ Z.mT
torch.outer(X.flatten()[:3], Z.flatten()[:4]); torch.einsum("...i,...i->...", X, Z)
"""
WRITES = """
X[S] = W; X[1:] = X[:-1].clone(); X[..., :-1] = X[..., 1:] + 1; X[0] = Z[-1]; X[-1] = C; X += Z
X.mul_(C); X.copy_(Y); X.zero_(); X.clamp_(-1, 2); X[P0] = Z; X[Y[:] > 0] = 1
X[J0[0]] = Z[0]; X.masked_fill_(Y > 0, 0); X.index_add_(D, J, Z); X.scatter_(D, Q, Z); X[S] += 1
X.diagonal().add_(1); X.mT[0] = 1; X.copy_(X.roll(1)); X.flatten()[1:3] = 2
X.select(D, K).fill_(1)
"""
ROUNDED = """
X; X; X; X; X; X; X; X; (X / 4).tanh(); X.float().softmax(D); X.float().mean(D); X / (Y.abs() + 1)
"""


def _templates(text):
    return re.split(r"; |\n", text.strip())


KINDS = [_templates(x) for x in (VIEWS, MOVES, ARITHMETIC, INDEXING, REDUCTIONS)]


@dataclass(frozen=True)
class Form:
    """What the programs of one pack have in common."""

    lengths: tuple[int, ...] = ()  # of a scan, and of those inside it
    reverse: bool = False
    mapped: bool = False
    gradients: bool = False

    @classmethod
    def of(cls, seed):
        draw = random.Random(seed)
        lengths = tuple(draw.randint(1, 3) for _ in range(draw.choice([0, 1, 1, 1, 2])))
        return cls(lengths, *(draw.random() < 0.3 for _ in range(3)))


@dataclass
class Program:
    source: str
    inputs: list  # each with a row for every member

    def __post_init__(self):
        names = {"torch": torch, "F": torch.nn.functional}
        exec(self.source, names)
        self.function = names["program"]


def program(seed, form):
    """The first of this seed's that eager torch runs, with exact floats."""
    draw = random.Random(seed)
    while True:
        try:
            found = _Writer(draw, form).program()
            saved = []  # a loop's backward pass visits all of them, needed or not
            with (
                _Exact(),
                saved_tensors_hooks(lambda x, s=saved: s.append((x, x._version)) or x, lambda x: x),
            ):
                for member in range(MEMBERS):
                    run([found], form, plain_scan, [[x[member] for x in found.inputs]])
            if all(x._version == version for x, version in saved):
                return found
        except (RuntimeError, IndexError, OverflowError):
            continue


def run(programs, form, scan, inputs):
    """Each program's results, and then its gradients."""

    def together(generators, depth):
        requests = [next(x) for x in generators]
        if depth < len(form.lengths):
            bodies, carries, rows = map(list, zip(*requests, strict=True))

            def body(carries, rows):
                steps = [f(*c, x) for f, c, x in zip(bodies, carries, rows, strict=True)]
                return tuple(map(list, zip(*together(steps, depth + 1), strict=True)))

            ends = zip(*scan(body, carries, rows, reverse=form.reverse), strict=True)
            return [x.send(end) for x, end in zip(generators, ends, strict=True)]
        return requests

    if not form.gradients:
        return together([x.function(*y) for x, y in zip(programs, inputs, strict=True)], 0)
    with torch.enable_grad():
        inputs = [[x.detach().requires_grad_(x.is_floating_point()) for x in y] for y in inputs]
        results = together([x.function(*y) for x, y in zip(programs, inputs, strict=True)], 0)
        weights = [x for x in tree_leaves(inputs) if x.requires_grad]
        total = sum((x * _ramp(x)).sum() for x in tree_leaves(results) if x.requires_grad)
        slopes = torch.autograd.grad(total + weights[0].sum(), weights, materialize_grads=True)
    return [[x.detach() for x in found] for found in results], list(slopes)


def plain_scan(body, carry, rows, reverse):
    """What `ta.scan` promises, with nothing of ours."""

    def copies(nest):
        return tree_map(lambda x: x.contiguous().clone(), nest)

    steps, values = range(len(rows[0])), {}
    for k in reversed(steps) if reverse else steps:
        carry, values[k] = copies(body(copies(carry), copies([x[k] for x in rows])))
    return carry, [torch.stack(x) for x in zip(*map(values.get, steps), strict=True)]


def _ramp(x):
    return (torch.arange(x.numel()) % 3 + 1).view(x.shape)


class _Exact(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        limit = EXACT.get(getattr(result, "dtype", None))
        if limit and "empty" not in str(func) and not (result.abs() <= limit).all():
            raise OverflowError
        return result


class _Writer:
    """Runs each statement as it writes it, and leaves out those that fail."""

    def __init__(self, draw, form):
        self.draw, self.form, self.lines = draw, form, []
        self.values = {"torch": torch, "F": torch.nn.functional}
        self.fresh = (f"v{k}" for k in itertools.count())

    def program(self):
        draw, generator = self.draw, torch.Generator().manual_seed(self.draw.getrandbits(32))
        sides = draw.choices([1, 2, 3, 4, 5, 6, 9, 16, 19], [1, 4, 4, 4, 3, 3, 1, 2, 1], k=3)
        shapes = [sides[: draw.choice([1, 2, 2, 2, 3] if max(sides) < 9 else [1, 2, 2])]] * 2
        shapes += [[draw.choice(sides)]]
        types = [torch.float32, *(getattr(torch, draw.choice(TYPES)) for _ in range(2))]
        inputs = [
            torch.randint(-3, 5, (MEMBERS, *shape), generator=generator).to(dtype)
            for shape, dtype in zip(shapes, types, strict=True)
        ]
        names = [self.named(x[0].clone()) for x in inputs]
        self.lines.append(f"def program({', '.join(names)}):")
        known = self.block(names, names, 0)
        results = [self.rounded(name, known) for name in [*known[-2:], draw.choice(known)]]
        self.lines.append(f"    yield [{', '.join(results)}]")
        return Program("\n".join(self.lines), inputs)

    def named(self, value):
        self.values[name := next(self.fresh)] = value
        return name

    def block(self, known, fixed, depth):
        """Statements, with a scan among them if one is due. Nothing writes into the `fixed`."""
        known, indent = list(known), "    " * (depth + 1)
        for _ in range(self.draw.randint(1, 4) if self.form.lengths else self.draw.randint(3, 8)):
            self.statement(known, fixed, indent)
        if depth < len(self.form.lengths):
            self.scan(known, depth, indent)
            for _ in range(self.draw.randint(0, 1)):
                self.statement(known, fixed, indent)
        return known

    def scan(self, known, depth, indent):
        draw, length = self.draw, self.form.lengths[depth]
        first = [self.pick(known) for _ in range(draw.randint(1, 2))]
        source = draw.choice(known)
        rows = f"torch.stack([{source}.roll(k) for k in range({length})])"
        *carry, row = (self.named(self.values[x].contiguous().clone()) for x in [*first, source])
        self.lines.append(f"{indent}def body({', '.join(carry)}, {row}):")
        inner = self.block([*draw.sample(known, 2), row, *carry], known, depth + 1)
        after, y = [self.like(x, inner, typed=True) for x in carry], draw.choice(inner[2:])
        self.lines.append(f"{indent}    yield [{', '.join(after)}], {y}")
        ends = [self.named(self.values[x].clone()) for x in carry]
        ys = self.named(torch.stack([self.values[y]] * length))
        self.lines.append(
            f"{indent}[{', '.join(ends)}], {ys} = yield body, [{', '.join(first)}], {rows}"
        )
        known += [ys, *ends]

    def statement(self, known, fixed, indent):
        for _ in range(30):
            x, writes = self.pick(known), self.draw.random() < 0.25
            repeated = [name for name in known if 0 in self.values[name].stride()]
            if writes and any(self.shares(x, other) for other in (*fixed, *repeated)):
                continue
            templates = _templates(WRITES) if writes else self.draw.choice(KINDS)
            name, text = (
                next(self.fresh),
                self.filled(self.draw.choice(templates), x, known, writes),
            )
            if self.form.gradients and re.search("half|bfloat16", text):
                continue
            try:
                exec(line := text if writes else f"{name} = {text}", self.values)
            except (RuntimeError, IndexError, TypeError, ValueError):
                continue
            if writes or 0 < self.values[name].numel() <= 1_000:
                self.lines.append(indent + line)
                known += [] if writes else [name]
                return

    def rounded(self, name, known):
        exact = self.values[name].dtype in (torch.bool, torch.float16, torch.bfloat16)
        template = "X" if exact else self.draw.choice(_templates(ROUNDED))
        return self.filled(template.replace("Y", "X"), name, known, False)

    def pick(self, known):
        return known[-1 - min(int(self.draw.expovariate(0.6)), len(known) - 1)]

    def shares(self, first, second):
        return len({self.values[x].untyped_storage().data_ptr() for x in (first, second)}) == 1

    def like(self, x, known, typed=False, apart=False):
        """An expression with the shape of `x`."""
        value = self.values[x]
        alike = [name for name in known if self.values[name].shape == value.shape]
        text = name = self.pick(alike if self.draw.random() < 0.8 else known)
        other = self.values[name]
        if other.shape != value.shape:
            times = -(-value.numel() // other.numel())
            text = f"{name}.flatten().repeat({times})[:{value.numel()}].view({list(value.shape)})"
        elif apart and self.shares(x, name):
            text += ".clone()"
        if typed and other.dtype != value.dtype:
            text += ".long()" * (other.is_floating_point() > value.is_floating_point())
            text += f".to({value.dtype})"
        return text

    def filled(self, template, x, known, writes):
        draw, shape = self.draw, self.values[x].shape or (1,)
        axis = draw.randrange(-len(shape), len(shape))
        bounds = [draw.choice(["", "", 1, 2, -1, -2]) for _ in range(2)]
        cut = "{}:{}".format(*bounds) + draw.choice(["", "", ":2"])

        def like(typed=False):
            return self.like(x, known, typed, writes)

        def line(axis):
            return f"{like()}.movedim({axis}, 0).reshape({shape[axis]}, -1)[:, 0].long()"

        parts = {
            "X": lambda: x,
            "Y": like,
            "Z": lambda: like(True),
            "W": lambda: f"{like(True)}[{cut}]",
            "D": lambda: axis,
            "N": lambda: shape[axis],
            "K": lambda: draw.randrange(-shape[axis], shape[axis]),
            "P": lambda: f"{line(axis)}.argsort(stable=True)",
            "P0": lambda: f"{line(0)}.argsort(stable=True)",
            "J": lambda: f"({line(axis)} % {shape[axis]})",
            "J0": lambda: f"({line(0)} % {shape[0]})",
            "Q": lambda: f"{like()}.argsort(dim={axis}, stable=True)",
            "R": lambda: f"({like()}.long() % {shape[axis]})",
            "S": lambda: cut,
            "C": lambda: draw.choice([-2, -1, 1, 2, 3]),
            "T": lambda: f"torch.{draw.choice(TYPES)}",
        }
        return re.sub(rf"\b({'|'.join(parts)})\b", lambda m: str(parts[m[0]]()), template)
