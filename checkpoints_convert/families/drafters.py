"""The `config.json` of a drafter: in the `speculators` format, in its trainer's flat one, or Gemma 4's assistant's."""

import dataclasses
from typing import Any

from checkpoints_convert.families import gemma4, llama, qwen
from checkpoints_convert.families.common import hf
from checkpoints_convert.families.common.family import changed
from checkpoints_convert.families.common.hf_rope import read_rope, without
from checkpoints_convert.files.settings import REQUIRED, Settings, is_index, list_of
from checkpoints_convert.spec import AssistantConfig, Attention, DFlashConfig, DrafterConfig, Eagle3Config, ModelConfig

_KIND = "speculators_model_type"
_DEFAULTS = {family.model_type: family.defaults for family in (*llama.FAMILIES, *qwen.FAMILIES)}
_NAMES = {"layers": "layers", "embed_tokens": "embed_tokens", "final_norm": "norm"}
_NAMES |= {"draft.join": "fc", "draft.offsets": "d2t"}


def read_drafter_config(settings: Settings, target: ModelConfig) -> DrafterConfig | None:
    """None for an ordinary model. Only its tensors tell whether it has embeddings and a head."""
    classes = " ".join(settings.texts("architectures", [])).lower()
    with settings.blamed():
        if settings.text("model_type", "") in ("gemma4_assistant", "gemma4_unified_assistant"):
            return _assistant(settings, target)
        if _KIND in settings:
            kind, body = (
                settings.choice(_KIND, ("eagle3", "dflash", "dspark")),
                settings.section("transformer_layer_config"),
            )
            return _eagle3(settings, body, target) if kind == "eagle3" else _dflash(settings, body, target, kind)
        if "dflash2" in classes or ("eagle" in classes and "eagle3" not in classes):
            raise settings.unsupported("architectures", "of its kin, qjax drafts with EAGLE-3, DFlash and DSpark")
        if kind := next((kind for kind in ("dspark", "dflash") if kind in classes), None):
            return _dflash(settings.filled_from(settings.section("dflash_config")), settings, target, kind)
        if "eagle3" in classes or "draft_vocab_size" in settings:  # the first files call themselves Llamas
            return _eagle3(settings.filled_from(settings.section("eagle_config")), settings, target)
    return None


def _body(settings: Settings, target: ModelConfig, *, qk_norm: bool, partial_rope: bool = False) -> ModelConfig:
    settings = without(settings.over(_DEFAULTS[settings.choice("model_type", ("llama", "qwen3"))]), "mrope_section")
    rope = read_rope(settings, hf.attention(settings).head_size, partial=partial_rope)
    config = changed(hf.llama(settings, rope), mixer={"qk_norm": qk_norm, **hf.biases(settings)})
    _require(settings, "vocab_size", target.vocab_size)
    return hf.with_window(settings, config, lambda layer: False)


def _require(settings: Settings, key: str, value: int) -> None:
    if settings.count(key, value) != value:
        raise settings.invalid(key, f"{value} to draft for this model")


def _shared(settings: Settings, body: Settings, target: ModelConfig) -> dict[str, Any]:
    _require(settings, "num_target_layers", len(target.layers))
    has_own_width = "target_hidden_size" in settings
    _require(*(settings, "target_hidden_size") if has_own_width else (body, "hidden_size"), target.hidden_size)
    return {"target_width": target.hidden_size, "head_rows": settings.count("draft_vocab_size", target.vocab_size)}


def _taps(
    settings: Settings, key: str, target: ModelConfig, default: Any = REQUIRED, shift: int = 0
) -> tuple[int, ...]:
    last = len(target.layers) - shift
    accepts = list_of(lambda index: is_index(index) and index <= last, range(1, 65))
    expected = f"a list of numbers from 0 to {last} to draft for this model"
    return tuple(index + shift for index in settings.checked(key, accepts, expected, default))


def _eagle3(settings: Settings, body: Settings, target: ModelConfig) -> DrafterConfig:
    settings.refuse_changed({"use_aux_hidden_state": True, "parallel_drafting": False})
    count, each_has_a_norm = len(target.layers), settings.flag("fc_norm", False)
    usual = [2, count // 2, count - 3] if count >= 3 else REQUIRED
    taps = _taps(settings, "eagle_aux_hidden_state_layer_ids", target, usual)
    norms = [f"fc_norm.{index}" for index in range(len(taps))] * each_has_a_norm
    norms = norms or ["input_norm"] * settings.flag("norm_before_fc", False)
    return Eagle3Config.around(
        _body(body, target, qk_norm=body.get("model_type") == "qwen3", partial_rope=True),
        _NAMES
        | {"draft.hidden_norm": "layers.0.hidden_norm"}
        | {f"draft.feature_norm.{i}": n for i, n in enumerate(norms)},
        taps=taps,
        usual_count=4,
        feature_norms=len(norms),
        norms_residual=settings.flag("norm_before_residual", False),
        norms_output=settings.flag("norm_output", False),
        **_shared(settings, body, target),
    )


def _dflash(settings: Settings, body: Settings, target: ModelConfig, kind: str) -> DrafterConfig:
    """The flat format counts the layers that streams leave, and `speculators` those that they enter."""
    config, is_flat, is_dspark = _body(body, target, qk_norm=True), _KIND not in settings, kind == "dspark"
    settings.choice("markov_head_type", ("vanilla",), "vanilla")
    from_anchor, rank = settings.flag("sample_from_anchor", is_dspark), settings.over({"markov_rank": 256 * is_dspark})
    if (count := settings.count("block_size", 8) - (not from_anchor)) < 1:
        raise settings.invalid("block_size", "at least 2")
    windows_are_causal = not settings.flag("sliding_window_non_causal", False)
    causal = settings.flag("causal", settings.flag("is_causal", None))
    key = "target_layer_ids" if is_flat else "aux_hidden_state_layer_ids"
    markov = {"draft.markov_in": "markov_head.markov_w1", "draft.markov_out": "markov_head.markov_w2"}
    return DFlashConfig.around(
        config,
        _NAMES | markov | {"draft.hidden_norm": "hidden_norm"},
        taps=_taps(settings, key, target, shift=int(is_flat)),
        usual_count=count,
        mask_token=settings.checked(
            "mask_token_id", lambda value: is_index(value) and value < target.vocab_size, "a token's id"
        ),
        causal=tuple(
            bool(each.window) and windows_are_causal if causal is None else causal for each in config.attention.values()
        ),
        from_anchor=from_anchor,
        scales_embeddings=is_flat,
        markov_rank=rank.count_or_0("markov_rank"),
        **_shared(settings, body, target),
    )


def _assistant(settings: Settings, target: ModelConfig) -> DrafterConfig:
    """Each layer sees the keys and values of the target's last layer of its kind."""
    text = settings.section("text_config")
    _require(text, "vocab_size", target.vocab_size)
    _require(settings.over({"backbone_hidden_size": 1536}), "backbone_hidden_size", target.hidden_size)
    unshared = text.updated({"num_kv_shared_layers": 0})
    body = hf.read_as(next(each for each in gemma4.FAMILIES if each.model_type == "gemma4_text"), unshared)
    lenders = {mixer.window is None: (i, mixer) for i, mixer in target.attention.items() if mixer.lender is None}
    layers = []
    for layer in body.layers:
        own = layer.mixer
        assert isinstance(own, Attention)
        index, lender = lenders.get(own.window is None, (None, None))
        if not isinstance(lender, Attention) or lender.head_size != own.head_size:
            kind = "sliding" if own.window else "global"
            raise ValueError(
                f"this assistant needs a target with {kind} layers whose heads have {own.head_size} elements"
            )
        seen = {"lender": index, "window": lender.window, "kv_heads": lender.kv_heads}
        mixer = dataclasses.replace(own, value_norm=False, keys_are_values=False, **seen)  # type: ignore[arg-type]
        layers.append(dataclasses.replace(layer, mixer=mixer))
    names = {"draft.join": "pre_projection", "draft.out": "post_projection"}
    return AssistantConfig.around(
        body,
        names | {"draft.clusters": "masked_embedding.centroids", "draft.ordering": "masked_embedding.token_ordering"},
        layers=tuple(layers),
        tie_word_embeddings=settings.flag("tie_word_embeddings", True),
        taps=(len(target.layers),),
        target_width=target.hidden_size,
        usual_count=4,
        head_rows=target.vocab_size,
        clusters=settings.count("num_centroids", 2048) if settings.flag("use_ordered_embeddings", False) else 0,
        chosen_clusters=settings.count("centroid_intermediate_top_k", 32),
    )
