"""The specs in saved models: the permanent folders of versions 2 and 3, and what damage to a manifest gives."""

import dataclasses
import functools
import json
import operator
import shutil
from pathlib import Path

import jax
import pytest

import checkpoints_convert
import qjax
from checkpoints_convert import CheckpointError, UnsupportedError, load_checkpoint, spec
from checkpoints_convert.families.common.family import changed
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.formats.saved.config import read_config, write_config
from qjax.model import Decoder
from qjax.weights import ModelOptions, outline_model
from tests.families import tiny_models as tiny
from tests.families.test_family_parity import compare, dtype, source, token_ids  # noqa: F401

DATA = Path(__file__).parents[1] / "data"
VERSION_3 = DATA / "saved-v3"
SAVED = {
    2: ["gemma3", "gguf-gemma2", "mixtral-fp8-static", "phi4-short-w4a16", "qwen2-moe"],
    3: ["gguf-gemma2", "mixtral-fp8-static", "phi4-short-w4a16"],
}
FOLDERS = [(version, name) for version, names in SAVED.items() for name in names]
GENERATION = {"suppress_tokens": [7], "num_beams": 2, "typical_p": 0.5}
OPT = tiny.OPT | {"enable_bias": True, "do_layer_norm_before": False, "word_embed_proj_dim": 32}
SPECS = {
    **{
        name: checkpoints_convert.read_config(tiny.CASES[name].config)
        for name in ("gemma3", "qwen2-moe", "qwen2-yarn-window", "qwen3_5", "gemma4-odd", "gpt-oss", "ministral3")
    },
    "gelu-experts": checkpoints_convert.read_config(tiny.MIXTRAL | {"hidden_act": "gelu"}),
    "opt": checkpoints_convert.read_config(OPT),
    "glm": changed(checkpoints_convert.read_config(tiny.GLM), mixer={"split": True}),
}


@pytest.fixture
def from_any_cpu(monkeypatch):
    """NumPy's powers differ in the last bit with and without AVX-512, so frozen frequencies may too."""

    def are_equal(a, b):
        if not isinstance(b, spec.Rope):
            return NotImplemented
        own, others = ([*each.frequencies, *(each.short_frequencies or ())] for each in (a, b))
        rest = {"frequencies": None, "short_frequencies": None}
        return vars(a) | rest == vars(b) | rest and own == pytest.approx(others, rel=2**-51, abs=0)

    monkeypatch.setattr(spec.Rope, "__eq__", are_equal)


def frozen_specs():
    manifests = {name: json.loads((VERSION_3 / name / "qjax.json").read_text()) for name in SAVED[3]}
    return manifests | json.loads((VERSION_3 / "specs.json").read_text())


@pytest.mark.parametrize(("version", "name"), FOLDERS)
def test_a_saved_folder_gives_its_references_logits(compare, dtype, version, name):  # noqa: F811
    case, folder = tiny.CASES.get(name), DATA / f"saved-v{version}" / name
    length = case.max_model_len if case and version == 2 else None  # version 3 keeps it
    with qjax.load(folder, dtype=dtype, max_model_len=length, max_num_seqs=1) as llm:
        compare(name, f"saved {version}", jax.jit(Decoder.__call__)(llm.model, token_ids(name)[None])[0])


@pytest.mark.parametrize(("version", "name"), FOLDERS)
def test_a_saved_folder_has_the_specs_and_tensors_of_its_source(tmp_path, from_any_cpu, version, name):
    folder = DATA / f"saved-v{version}" / name
    assert json.loads((folder / "qjax.json").read_text())["version"] == version
    saved, original = load_checkpoint(folder), load_checkpoint(source(name, tmp_path))
    assert saved.config.for_context(256) == original.config.for_context(256)
    assert saved.tensors.keys() == original.tensors.keys()


def test_version_3_keeps_the_rules_of_generation():
    defaults = load_checkpoint(VERSION_3 / "mixtral-fp8-static").generation
    assert (defaults.rules, defaults.unfollowed) == ({"suppress_tokens": [7]}, ("num_beams=2",))
    assert defaults.unfollowed_in_sampling == ("typical_p=0.5",)


def parts_of(value):
    if isinstance(value, tuple):
        yield from (part for each in value for part in parts_of(each))
    elif dataclasses.is_dataclass(value):
        yield value
        yield from parts_of(tuple(vars(value).values()))


def test_every_field_of_every_spec_is_frozen_with_a_value_of_its_own(from_any_cpu):
    """A new field or kind of part needs a line in `specs.json`, so that it keeps its spelling."""
    configs = {name: read_config(Settings(manifest, name)) for name, manifest in frozen_specs().items()}
    assert configs.items() >= SPECS.items()
    parts = list(parts_of(tuple(configs.values())))
    kinds = filter(dataclasses.is_dataclass, vars(spec).values())
    for kind in (kind for kind in kinds if not issubclass(kind, spec.DrafterConfig)):  # which are never saved
        for field in (field for field in dataclasses.fields(kind) if field.compare):
            assert any(type(part) is kind and getattr(part, field.name) != field.default for part in parts), field


@pytest.mark.parametrize("name", tiny.CASES)
def test_specs_come_back_from_json(name):
    config = checkpoints_convert.read_config(tiny.CASES[name].config).for_context(tiny.CASES[name].max_model_len)
    assert read_config(Settings(json.loads(json.dumps(write_config(config))), "qjax.json")) == config


@pytest.mark.parametrize(
    ("version", "keys", "value", "error", "message"),
    [
        (2, "config num_experts_per_tok", None, CheckpointError, "no config.num_experts_per_tok"),
        (2, "config num_experts_per_tok", 9, CheckpointError, "cannot choose 9 of 3"),
        (2, "config windowed_layers", [2], CheckpointError, "no config.sliding_window"),
        (2, "config dense_layers", [2], CheckpointError, "dense_layers"),
        (2, "config short_rope_frequencies", [1.0], CheckpointError, "16 numbers"),
        (2, "modules experts_in", ["w1"], CheckpointError, "a list of 2 names"),
        (3, "layers 0 mlp per_token", None, CheckpointError, "no layers.0.mlp.per_token"),
        (3, "layers 0 mlp per_token", 9, CheckpointError, "in layers.0.mlp, cannot choose 9 of 3"),
        (3, "layers 0 mixer window", 0, CheckpointError, "window is 0"),
        (3, "layers 0 mixer rope frequencies", [1.0] * 17, CheckpointError, "17 rotary frequencies"),
        (3, "layers 0 mixer rope frequencies", ["1"], CheckpointError, "a list of numbers"),
        (3, "layers 0 mixer rope short_context", 8, CheckpointError, "go together"),
        (3, "layers 0 norms", None, CheckpointError, "no layers.0.norms.kind"),
        (3, "layers 0 norms outputs", True, CheckpointError, "lists no tensor"),
        (3, "config layers", [1], CheckpointError, "of the manifest's layers"),
        (3, "config layers", [], CheckpointError, "of the manifest's layers"),
        (3, "names router", "gate", CheckpointError, "lists no tensor model.layers.0.gate"),
        (3, "layers 0 mixer kind", "Mamba", UnsupportedError, "Mamba"),
        (3, "layers 0 mixer alibi", True, UnsupportedError, "alibi"),
        (3, "layers 0 mlp activation", "swiglu", UnsupportedError, "swiglu"),
    ],
)
def test_a_damaged_or_later_spec_is_named(tmp_path, version, keys, value, error, message):
    folder = shutil.copytree(DATA / f"saved-v{version}" / "mixtral-fp8-static", tmp_path / "model")
    manifest, (*parents, key) = json.loads((folder / "qjax.json").read_text()), keys.split()
    functools.reduce(operator.getitem, parents, manifest)[key] = value
    (folder / "qjax.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckpointError, match=message) as caught:
        load_checkpoint(folder)
    assert caught.type is error


def test_a_tensor_that_no_module_takes_is_refused():
    config = SPECS["qwen2-moe"]
    layer = dataclasses.replace(config.layers[1], norms=spec.Norms(1e-5, outputs=True))
    config = dataclasses.replace(config, layers=(layer,)).named({"mlp_norm": "pre_feedforward_layernorm"})
    with pytest.raises(UnsupportedError, match=r"no place for model\.layers\.0\.post_feedforward_layernorm"):
        outline_model(checkpoints_convert.random_checkpoint(config, "bf16"), ModelOptions())
