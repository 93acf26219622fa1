"""An fp8 cache against the plain one, over 4 tokens and the top 8."""

import functools
import json

import numpy as np
import pytest

from pallas_kernels import Target
from qjax.testing import greedy_outputs
from tests.parity.matrix.checks import check_greedy
from tests.parity.matrix.prompts import TEXTS
from tests.parity.matrix.sources import SMOLLM2, is_on_hub, load, locate, row

# Where the scales come from, and the cache that goes with them.
CACHES = {"checkpoint": "fp8_e4m3", "none": "fp8_e5m2", "json": "fp8_e4m3"}
# Two to four times what rounding costs the small models, and SmolLM2. Ignoring the stored scales gives a gap of 1.
SMALL_TOLERANCES = {"fp8_e4m3": 0.1, "fp8_e5m2": 0.2}
REAL_TOLERANCES = {"fp8_e4m3": 0.2, "fp8_e5m2": 0.4}
CHECKPOINTS = [
    ("ct-kv-scales-matter", "checkpoint"),
    ("ct-w4a16-group128", "none"),
    ("ct-w4a16-group128", "json"),
    ("nm-testing/Meta-Llama-3-8B-Instruct-FP8-KV", "checkpoint"),
    ("meta-llama/Meta-Llama-3-8B-Instruct", "none"),
    ("meta-llama/Llama-2-7b-chat-hf", "json"),
    (SMOLLM2, "none"),
    (SMOLLM2, "json"),
]
SAMPLE = {("checkpoint", "compiled"), ("none", "compiled"), ("json", "eager")}


@pytest.fixture(params=["xla", "cudnn", "pallas"])
def attention_backend(request):
    if request.param == "cudnn" and Target.of().capability < 8:
        pytest.skip("cuDNN attention needs an NVIDIA GPU of compute capability 8.0 or later")
    if request.param == "pallas" and (obstacle := Target.of().why_no_kernel()):
        pytest.skip(obstacle)
    return request.param


@functools.cache
def plain_outputs(source):
    with load(source, kv_cache_dtype="model") as llm:
        return greedy_outputs(llm, TEXTS, max_tokens=4, num_logprobs=8)


def write_scales(path, config):
    """A different scale for each layer, none of them a power of two."""
    scales = np.linspace(0.15, 0.22, config.num_hidden_layers, dtype=np.float32)
    cache = {"dtype": "float8_e4m3fn", "scaling_factor": {"0": dict(enumerate(scales.tolist()))}}
    path.write_text(json.dumps({"model_type": config.model_type, "kv_cache": cache}))
    return scales[:, None]


@pytest.mark.parametrize(
    ("name", "scales", "mode"),
    [
        row(name, scales, mode, sampled=(scales, mode) in SAMPLE)
        for name, scales in CHECKPOINTS
        for mode in ("compiled", "eager")
    ],
)
def test_fp8_cache(name, scales, mode, attention_backend, teacher_forced, tmp_path):
    source, cache = locate(name), CACHES[scales]
    options = {"kv_cache_dtype": cache, "attention_backend": attention_backend, "enforce_eager": mode == "eager"}
    expected, expected_scales = plain_outputs(source), 1
    with load(source, kv_cache_dtype="model") as plain:
        if scales == "json":
            options["quantization_param_path"] = tmp_path / "kv_cache_scales.json"
            expected_scales = write_scales(options["quantization_param_path"], plain.summary().config)
        with load(source, **options) as llm:
            summary, outputs = llm.summary(), greedy_outputs(llm, TEXTS, max_tokens=4, num_logprobs=8)

        assert (summary.kv_cache_dtype, summary.attention["decode"]) == (cache, attention_backend)
        found_scales = np.stack([summary.k_scales, summary.v_scales])
        assert (found_scales != 1 if scales == "checkpoint" else found_scales == expected_scales).all()
        check_greedy(outputs, expected)
        # The plain model does the scoring, so that what is measured came through the fp8 pages.
        teacher_forced(plain, outputs, (REAL_TOLERANCES if is_on_hub(name) else SMALL_TOLERANCES)[cache])
