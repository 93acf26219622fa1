"""Steps of real sizes, compiled to a card's machine code. None may spill, or take too much shared memory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.drafting import drafter_for
from checkpoints_convert import random_checkpoint
from pallas_kernels import Ranking
from qjax.bench.shapes import shape_of
from qjax.drafting.pairing import paired
from qjax.drafting.sources import Opened
from qjax.engine.capacity import Capacity
from qjax.engine.programs import Programs
from qjax.engine.shapes import ACCELERATOR_SIZES
from qjax.model import Decoder
from qjax.weights import ModelOptions
from tests.pallas_kernels.cards import build, spilled_bytes, target_of
from tests.qjax.model.models import outline, step_arguments

pytestmark = pytest.mark.ptxas
exhaustive = pytest.mark.exhaustive
MIXED = {"rows": 32, "tokens": 512, "mixed": True}


@pytest.fixture
def assert_compiles(card, capfd):
    def assert_compiles(config, format, step, **options):
        model = outline(config, format, target_of(card), **options)
        batch, state = step_arguments(model, **step, pages=512, width=128)
        spilled, compiled = spilled_bytes(capfd, card, Decoder.step, model, batch, state, donate_argnums=2)
        assert spilled == 0
        in_place = compiled.memory_analysis().alias_size_in_bytes
        assert in_place == sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(state))

    return assert_compiles


def test_a_whole_8b(assert_compiles):
    assert_compiles(shape_of("llama-3-8b"), "q4_k_m", {"rows": 1})


@pytest.mark.parametrize(
    ("shape", "format", "step", "cache"),
    [
        pytest.param("llama-3-8b", "fp8_block", {"rows": 32}, "fp8", id="fp8"),
        pytest.param("qwen3-30b-a3b", "w4a16", MIXED, "model", id="experts"),
        pytest.param("llama-3-8b", "q4_k_m", {"rows": 1, "tokens": 5}, "model", id="drafts"),
        pytest.param("llama-3-8b", "iq4_xs", {"rows": 64}, "fp8_e5m2", id="table", marks=exhaustive),
        pytest.param("llama-3-8b", "w8a8", MIXED, "model", id="int8", marks=exhaustive),
        pytest.param("gpt-oss-20b", "mxfp4", {"rows": 8}, "model", id="sinks", marks=exhaustive),
        pytest.param("gpt-oss-20b", "mxfp4", {"rows": 1}, "model", id="a short step", marks=exhaustive),
        pytest.param("smollm2-135m", "q8_0", {"rows": 1}, "model", id="narrow", marks=exhaustive),
        pytest.param("glm-4.7-flash", "q4_k_m", {"rows": 8}, "model", id="latent", marks=exhaustive),
        pytest.param("glm-4.7-flash", "q4_k_m", {"rows": 1}, "fp8", id="fp8 latent", marks=exhaustive),
        pytest.param("gemma-4-31b", "q4_k_m", {"rows": 1}, "model", id="heads of 512", marks=exhaustive),
        pytest.param("gemma-4-31b", "q4_k_m", {"rows": 8}, "fp8", id="fp8 heads of 512", marks=exhaustive),
        pytest.param("gemma-3-12b", "q8_0", {"rows": 1}, "fp8", id="heads of 256", marks=exhaustive),
    ],
)
def test_one_layer(assert_compiles, shape, format, step, cache):
    assert_compiles(shape_of(shape, num_hidden_layers=1), format, step, kv_cache_dtype=cache)


@pytest.mark.ptxas(9.0)
def test_products_of_one_input_copy_no_weights(card):
    x, w = np.zeros((8, 4096), jnp.bfloat16), np.zeros((6144, 4096), jnp.bfloat16)
    compiled = build(card, lambda x, first, second: (x @ first.T, x @ second.T), x, w, w)[1]
    assert "concatenate(" not in compiled.as_text()


@pytest.mark.ptxas(9.0)
def test_ranking_experts_takes_two_launches_however_their_shares_are_used(card):
    def weighed(keys, results):
        shares = Ranking(keys, 8, 128).highest()[1]
        return sum(shares[:, choice, None] * results[choice] for choice in range(8))

    compiled = build(card, weighed, np.zeros((32, 128), np.float32), np.zeros((8, 32, 2048), np.float32))[1]
    assert compiled.as_text().partition("\nENTRY")[2].count(" fusion(") == 3


@pytest.mark.ptxas(9.0)
def test_a_runs_conditional_copies_no_history(card):
    model = outline(shape_of("tiny", num_hidden_layers=1), "bf16", target_of(card, "xla"))
    programs = Programs(model, Capacity(model.pools, (8,), 64, 24, ACCELERATOR_SIZES))
    recipe = programs._recipe(programs.capacity.shapes.runs[0])
    text = build(card, recipe.function, *recipe._types(None), donate_argnums=recipe.donated)[1].as_text()
    assert re.search(r"s32\[24,512\].* conditional\(", text) and not re.search(r"s32\[24,512\]\S* copy\(", text)


@exhaustive
@pytest.mark.ptxas(9.0)
@pytest.mark.parametrize("step", [{"rows": 1}, {"rows": 32}, MIXED], ids=["single", "batch", "mixed"])
@pytest.mark.parametrize(
    ("shape", "layers"),
    [("qwen3.8-27b", 4), ("qwen3.6-35b-a3b", 4), ("gemma-4-26b-a4b", 2), ("gpt-oss-20b", 2), ("glm-4.7-flash", 2)],
)
def test_each_kind_of_layer_on_hopper(assert_compiles, shape, layers, step):
    assert_compiles(shape_of(shape, num_hidden_layers=layers), "mxfp4" if "oss" in shape else "q4_k_m", step)


@exhaustive
@pytest.mark.ptxas(9.0, 8.6)
@pytest.mark.parametrize(
    ("shape", "kind"), [*(("llama-3-8b", kind) for kind in ("ngram", "eagle3", "dflash")), ("qwen3.8-27b", "mtp")]
)
def test_a_round_of_drafts(card, capfd, shape, kind):
    model = outline(config := shape_of(shape, num_hidden_layers=4), "q4_k_m", target_of(card))
    checkpoint = None if kind == "ngram" else random_checkpoint(drafter_for(kind, config), "bf16")
    drafter = Opened(checkpoint, ModelOptions(backend=model.target)).build(model)
    pools = paired(model, drafter).pools
    programs = Programs(model, Capacity(pools, (64,) * len(pools), 4096, 1, ACCELERATOR_SIZES), drafter=drafter)
    recipe = programs._recipe(max(programs.drafting.costs))
    assert spilled_bytes(capfd, card, recipe.function, *recipe._types(None), donate_argnums=recipe.donated)[0] == 0
