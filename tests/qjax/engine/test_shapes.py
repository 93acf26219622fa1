"""How few programs there are, and that each step has one."""

import dataclasses

import pytest

from checkpoints_convert import random_checkpoint
from pallas_kernels import Target
from qjax.bench import SHAPES
from qjax.bench.shapes import shape_of
from qjax.engine.capacity import Capacity
from qjax.engine.programs import Programs
from qjax.engine.shapes import ACCELERATOR_SIZES, HOST_SIZES, Shapes
from qjax.weights import ModelOptions, outline_model


@pytest.mark.parametrize("context", [2048, 131_072])
def test_sixteen_programs_serve_any_context_batch_and_options(context):
    config = SHAPES["llama-3-8b"]
    checkpoint = random_checkpoint(dataclasses.replace(config, layers=config.layers[:1]), "w4a16")
    model = outline_model(checkpoint, ModelOptions(backend=Target.H100))
    assert len(Programs(model, Capacity(model.pools, (4096,), context, 256, ACCELERATOR_SIZES)).names) == 16


@pytest.mark.parametrize(
    ("shape", "layers", "steps"), [("llama-3-8b", 2, 8), ("llama-3-70b", 5, 4), ("qwen3-30b-a3b", 16, 8)]
)
def test_a_lone_sequence_has_longer_runs_if_its_steps_read_little(shape, layers, steps):
    """The mixture holds more than either of the others."""
    model = outline_model(random_checkpoint(shape_of(shape, num_hidden_layers=layers), "w4a16"), ModelOptions())
    shapes = Programs(model, Capacity(model.pools, (64,), 2048, 8, ACCELERATOR_SIZES)).capacity.shapes
    assert [each.steps for each in (*shapes.runs, *shapes.guided)] == [steps, 4, 4, 4]


@pytest.mark.parametrize("sizes", [HOST_SIZES, dataclasses.replace(ACCELERATOR_SIZES, lone_pages=(8, 32))])
@pytest.mark.parametrize(("sequences", "context"), [(1, 2), (5, 65), (33, 700), (256, 8192), (5000, 4096)])
def test_every_step_has_a_listed_shape_with_room_for_it(sizes, sequences, context):
    shapes = Shapes(sizes, sequences, context)
    for count in {1, 2, 9, 64, 65, 200, sequences} & set(range(sequences + 1)):
        for cached in (0, 508, 509, context - 1):
            assert shapes.to_decode(count, cached, may_run=False).steps == 1
            for has_masks in (False, True):
                shape = shapes.to_decode(count, cached, may_run=True, has_masks=has_masks)
                assert shape in shapes.all and shape.tokens >= count
                assert shape.is_guided == (has_masks and shape.steps > 1)
                assert shape.pages is None or shape.pages * 64 >= cached + shape.steps
        for pending in (64, 640, 9000):
            for is_watched in (False, True):
                shape = shapes.to_prefill(count - 1, pending, is_watched=is_watched)
                assert shape in shapes.all and shape.tokens >= count - 1 + 64


def test_a_prompt_is_cut_to_waste_little_and_a_stream_keeps_steps_short():
    shapes = Shapes(ACCELERATOR_SIZES, 256, 32_768)
    first = [shapes.to_prefill(0, pending, is_watched=False).tokens for pending in (64, 448, 1088, 2048, 9000)]
    assert first == [128, 512, 1024, 2048, 4096]
    assert shapes.to_prefill(1, 9000, is_watched=True).tokens == 512
