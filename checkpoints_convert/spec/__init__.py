"""What a decoder computes and which tensors that takes, whichever file described it.

Saved models hold these classes field by field, so a field keeps its name, and a new one has a neutral default.
"""

from checkpoints_convert.spec.drafters import AssistantConfig, DFlashConfig, DrafterConfig, Eagle3Config, MtpConfig
from checkpoints_convert.spec.mixers import (
    LARGEST_HEAD,
    LATENT_NORM_EPS,
    Attention,
    Delta,
    Index,
    Latent,
    Rope,
    Sharpening,
)
from checkpoints_convert.spec.mlps import Activation, Clipping, Dense, Experts, Groups
from checkpoints_convert.spec.model import MOST_LAYERS, LayerSpec, ModelConfig, Norms, tensors
from checkpoints_convert.spec.names import USUAL_NAMES
from checkpoints_convert.spec.tensor import Cut, Fused, Tensor

__all__ = [
    "LARGEST_HEAD",
    "LATENT_NORM_EPS",
    "MOST_LAYERS",
    "USUAL_NAMES",
    "Activation",
    "AssistantConfig",
    "Attention",
    "Clipping",
    "Cut",
    "DFlashConfig",
    "Delta",
    "Dense",
    "DrafterConfig",
    "Eagle3Config",
    "Experts",
    "Fused",
    "Groups",
    "Index",
    "Latent",
    "LayerSpec",
    "ModelConfig",
    "MtpConfig",
    "Norms",
    "Rope",
    "Sharpening",
    "Tensor",
    "tensors",
]
