"""The programs of one model and capacity: what each is compiled for, and when."""

import concurrent.futures
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from pallas_kernels import ceil_div, pages_for
from qjax.compiling import Recipe, Urgency, compiler, persistent_compiles
from qjax.drafting import pairing
from qjax.drafting.drafter import Drafter, nbytes
from qjax.engine import lines, packing, rounds, steps
from qjax.engine.capacity import Capacity
from qjax.engine.drafts import LONGEST_HISTORY, Drafting
from qjax.engine.hosts import spans_processes
from qjax.engine.request import Request
from qjax.engine.shapes import Shape
from qjax.model import Decoder
from qjax.model.banks import Room
from qjax.model.mesh import model_specs
from qjax.model.mlps.experts import Mixture
from qjax.sampling.options import USUAL_TOP_LOGPROBS
from qjax.weights.banks import Banks, bank_types

# A step's shape; the choice of tokens, with so many of the likeliest; "tables", which sets those for penalties; or the
# room of the banks in which it sets a slot.
Name = Shape | int | str | Room
# A smaller model compiles so quickly that starting other processes, or compiling what nobody asked for, would not pay.
_LARGE_MODEL_BYTES = 64 * 2**20
_FOR_A_FIRST_ANSWER = 3
# If a lone token reads less, a usual run may be over before a slow host has launched the next.
_QUICK_STEP_BYTES = 4e9


def describe(name: Name) -> str:
    if isinstance(name, Room):
        return "the placing of adapters"
    return str(name) if isinstance(name, Shape) else "sampling" if isinstance(name, int) else "penalties"


class Programs:
    """`programs[name]` waits for one to be compiled. The model may be an outline, whose programs the real one finds."""

    def __init__(
        self,
        model: Decoder,
        capacity: Capacity,
        *,
        eager: bool = False,
        drafter: Drafter | None = None,
        drafts: int | None = None,
    ) -> None:
        """`drafts` is the most in a round. By default the drafter says."""
        self.drafter = drafter
        choices = () if eager else (mixer.choice(model.dtype) for mixer in model.attention.values())
        narrow = tuple(sorted({pages for choice in choices for pages in choice.lone_pages}))
        runs = () if eager else capacity.sizes.runs
        guided = capacity.sizes.guided if runs and model.mesh is None and lines.reaches(model.target) else ()
        longer = 2 * capacity.sizes.run_steps if _step_bytes(model) < _QUICK_STEP_BYTES else None
        sizes = dataclasses.replace(capacity.sizes, runs=runs, guided=guided, lone_pages=narrow, lone_steps=longer)
        self.capacity = dataclasses.replace(capacity, sizes=sizes)
        self.width = pages_for(capacity.max_model_len)
        self._logit_rows = max(capacity.max_num_seqs, self.capacity.shapes.scoring.wanted)
        self._eager = eager
        self._compiles_ahead = False
        self.room: Room | None = None
        self._owner = object()
        weakref.finalize(self, compiler.withdraw, self._owner)
        self._forms: dict[object, dict[Name, compiler.Job]] = {}
        self.use_model(model)
        self.drafting = None
        if drafter is not None:
            drafting = Drafting.of(self._pair, drafts, capacity.sizes, capacity.max_num_seqs)
            self.drafting = dataclasses.replace(drafting, is_ready=functools.partial(_is_ready, weakref.ref(self)))

    def use_model(self, model: Decoder) -> None:
        """Any of its arrays that lie elsewhere, as an adapter's may, are brought to their places."""
        placed = jax.tree.map(lambda leaf: leaf, model)
        if not isinstance(jax.tree.leaves(model.lm_head)[0], jax.ShapeDtypeStruct):
            shardings: Any = model.placement
            if model.mesh is not None:
                shardings = jax.tree.map(functools.partial(NamedSharding, model.mesh), model_specs(model))
            placed = jax.device_put(placed, shardings)
            if not all(map(_lies_as, *map(jax.tree.leaves, (model, placed)))):
                model = jax.tree.map(lambda own, moved: own if _lies_as(own, moved) else moved, model, placed)
        self.model, self.placement = model, model.placement
        placed.num_tokens = model.config.vocab_size  # the engine is told that at run time
        self._pair = pairing.paired(placed, self.drafter)
        self.weights, self._structure = jax.tree.flatten(self._pair)
        # Kept for each form of model, so that switching between a base and its adapter compiles each only once.
        self._jobs = self._forms.setdefault((self._structure, tuple(map(_type_of, self.weights))), {})
        self._steps: dict[Shape, steps.Step] = {}

    def use_room(self, room: Room) -> None:
        """Adds the programs for steps with adapters. A step without any keeps its own."""
        self.room = room._replace(slots=min(room.slots, self.capacity.max_num_seqs))
        if self._compiles_ahead:
            self.compile_ahead()

    @property
    def eager(self) -> bool:
        """Under `jax.disable_jit`, JAX refuses to run what has been compiled."""
        return self._eager or jax.config.jax_disable_jit

    @property
    def shapes(self) -> list[Shape]:
        rooms = [None] if self.room is None else [None, self.room]
        shapes = [*self.capacity.shapes.all, *(self.drafting.costs if self.drafting else ())]
        return [shape._replace(room=room) for room in rooms for shape in shapes]

    @property
    def is_large(self) -> bool:
        return nbytes(self.weights) >= _LARGE_MODEL_BYTES

    @property
    def names(self) -> list[Name]:
        """All that are ever needed, apart from longer lists of log-probabilities. A first answer's come first."""
        first, second, *rest = self.shapes
        return [first, second, self.choice(0), *rest, "tables", *([self.room] if self.room else [])]

    def choice(self, num_top: int) -> int:
        size = USUAL_TOP_LOGPROBS if num_top <= USUAL_TOP_LOGPROBS else 1 << (num_top - 1).bit_length()
        return min(size, self.model.config.vocab_size)

    def step(self, shape: Shape) -> steps.Step:
        if shape not in self._steps:
            tables = min(shape.tokens, self.capacity.max_num_seqs), len(self.capacity.pages), shape.pages or self.width
            choosing = shape.tokens if shape.chooses else self._logit_rows
            looks_ahead = self.drafter is not None and self.drafter.looks_ahead
            self._steps[shape] = steps.Step(self._structure, shape, *tables, choosing, self.choice(0), looks_ahead)
        return self._steps[shape]

    def compile_ahead(self, *, only_first: bool = False) -> None:
        self._compiles_ahead = True
        if self.is_large:
            self.request(self.names[:_FOR_A_FIRST_ANSWER], Urgency.SOON)
            self.request(() if only_first else self.names, Urgency.LATER)

    def request(self, names: Iterable[Name], urgency: Urgency) -> dict[Name, concurrent.futures.Future[Any]]:
        """Has these compiled in the background, and gives those that are not ready yet."""
        missing = {}
        for name in () if self.eager else names:
            job = self._jobs.get(name)
            if job is None or not job.is_usable or not job.result.done():
                apart = isinstance(name, Shape) and self.is_large
                job = self._jobs[name] = compiler.request(self._recipe(name), self._owner, urgency, apart=apart)
            if not job.result.done():
                missing[name] = job.result
        return missing

    def __getitem__(self, name: Name) -> Callable[..., Any]:
        if self.eager:
            return self._recipe(name).function
        if name not in self._jobs:
            self.request([name], Urgency.NOW)
        return self._jobs[name].take()

    def close(self) -> None:
        """Gives up the compiles that nobody else wants. Collecting this object does too."""
        compiler.withdraw(self._owner)

    def new_arrays(self) -> dict[str, Any]:
        return _zeros(self._array_types())

    def new_banks(self, room: Room) -> Banks:
        return _zeros(bank_types(self.model, room))

    def lane_types(self, shape: Shape) -> tuple[jax.ShapeDtypeStruct, ...]:
        assert self.drafter is not None
        history = min(self.capacity.max_model_len, LONGEST_HISTORY) if self.drafter.reads_tokens else 1
        sizes = (shape.tokens, history), (shape.tokens,)
        return tuple(jax.ShapeDtypeStruct(each, np.int32, sharding=self.placement) for each in sizes)

    def _array_types(self) -> dict[str, Any]:
        capacity, vocabulary = self.capacity, self.model.config.vocab_size
        rows, array = capacity.max_num_seqs, functools.partial(jax.ShapeDtypeStruct, sharding=self.placement)
        state = pairing.state_types(self._pair, capacity.pages, rows)
        for_choice = packing.size_of(steps.choice_layout(self._logit_rows))
        return {
            "state": state if self.model.mesh else jax.tree.map(lambda each: array(each.shape, each.dtype), state),
            "pending": (array((self._logit_rows, vocabulary), jnp.float32), array((for_choice,), jnp.int32)),
            "rows": (array((rows,), jnp.int32), array((rows, vocabulary), jnp.int32)),
            "bias": array((rows, vocabulary), jnp.float32),
            "allowed": tuple(array((size, ceil_div(vocabulary, 32)), jnp.uint32) for size in capacity.shapes.choices),
        }

    def _recipe(self, name: Name) -> Recipe:
        types, target = self._array_types(), self.model.target
        state, pending, rows, bias, allowed = types.values()
        recipe = functools.partial(Recipe.of, target=target, placement=self.placement)

        def words(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, np.int32, sharding=self.placement)

        if isinstance(name, Room):
            banks = [bank_types(self.model, room) for room in (name, name._replace(slots=1))]
            return recipe(steps.set_adapter, (), (*banks, words()), donated=(0,))
        if isinstance(name, str):
            return recipe(steps.set_tables, (), (rows[1], bias, words(2 * bias.shape[1] + 1)), donated=(0, 1))
        if isinstance(name, int):
            arguments = pending, rows, words(1, self._logit_rows, 2 + 2 * name), bias, allowed
            return recipe(steps.choose, (self.capacity.shapes.choices, name, target), arguments, donated=(1, 2))
        step = self.step(name)
        weights = self.weights if name.room is None else (self.weights, bank_types(self.model, name.room))
        inputs = words(packing.size_of(step.layout))
        if name.drafts:
            lanes = self.lane_types(name)
            return recipe(rounds.run, (step,), (weights, state, rows, lanes, bias, inputs), donated=(1, 2, 3))
        function, middle = (steps.run, (rows, bias)) if name.steps > 1 else (steps.forward, (pending, rows[0]))
        return recipe(function, (step,), (weights, state, *middle, inputs), donated=(1, 2))


def _step_bytes(model: Decoder) -> float:
    """The weights that one token reads."""
    mixtures = [block.mlp for block in model.layers if isinstance(block.mlp, Mixture)]
    unread = sum(
        nbytes((each.expand, each.contract)) * (1 - each.part.per_token / each.part.count) for each in mixtures
    )
    return nbytes((model.layers, model.lm_head)) - unread


def _is_ready(reference: "weakref.ref[Programs]", shape: Shape, requests: Sequence[Request]) -> bool:
    """A large model goes on with plain steps while its rounds compile. Processes would not agree on when that ends."""
    programs = reference()
    if programs is None or not programs.is_large or spans_processes(programs.model.mesh):
        return True
    room = programs.room if any(request.adapter for request in requests) else None
    return not programs.request([shape._replace(room=room)], Urgency.SOON)


def _zeros(types: Any) -> Any:
    leaves, structure = jax.tree.flatten(types)
    with persistent_compiles():
        return jax.tree.unflatten(structure, _maker_of_zeros(*leaves)())


@functools.lru_cache(maxsize=16)
def _maker_of_zeros(*types: jax.ShapeDtypeStruct) -> Callable[[], list[jax.Array]]:
    """One program, since even from a warm cache each takes a tenth of a second to find."""
    return jax.jit(lambda: [jnp.zeros(a.shape, a.dtype) for a in types], out_shardings=[a.sharding for a in types])


def _lies_as(array: Any, other: jax.Array) -> bool:
    own, wanted = getattr(array, "sharding", None), other.sharding
    is_on_mesh = own is not None and getattr(own, "mesh", None) == getattr(wanted, "mesh", None)
    return is_on_mesh and wanted.is_equivalent_to(array.sharding, other.ndim)


def _type_of(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype
