"""One layer of the decoder."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float, Int32

from pallas_kernels import Norm, Sum
from qjax.model.batch import Batch
from qjax.model.layer_inputs import InputGate
from qjax.model.mixers.attention import Attention
from qjax.model.mixers.delta import Delta
from qjax.model.mixers.latent import Latent
from qjax.model.mlps.dense import Dense
from qjax.model.mlps.experts import Mixture
from qjax.model.state import LayerState


class Block(nnx.Module):
    """A mixer and an MLP, each added onto the residual stream, which stays a `Sum` for the next kernel to work out.

    Attributes:
        pre_norm: False puts each norm after its residual sum, not before its part.
        scale: Multiplies the whole stream at the end.
    """

    def __init__(
        self,
        mixer_norm: Norm,
        mixer: Attention | Latent | Delta,
        mlp_norm: Norm,
        mlp: Dense | Mixture,
        *,
        pre_norm: bool,
        input_gate: InputGate | None,
        scale: Float[Array, " 1"] | None,
    ) -> None:
        self.mixer_norm = nnx.data(mixer_norm)
        self.mixer = mixer
        self.mlp_norm = nnx.data(mlp_norm)
        self.mlp = mlp
        self.pre_norm = pre_norm
        self.input_gate = nnx.data(input_gate)
        self.scale = nnx.data(scale)

    def __call__(
        self,
        x: Sum,
        batch: Batch,
        state: LayerState | None,
        wanted: Int32[Array, " R"] | None = None,
        own_input: Sum | None = None,
        mixer_input: Sum | None = None,
    ) -> tuple[Sum, LayerState | None]:
        """If only some tokens are `wanted`, the others go no further than the mixer's state.

        A `mixer_input` takes the place of the normed stream.
        """
        with jax.named_scope("mixer"):
            expanded: Any  # whatever this kind of mixer takes
            if mixer_input is None:
                expanded, x = self.mixer.expand(self._before(x, self.mixer_norm))
            else:
                expanded, _ = self.mixer.expand(mixer_input)
            upcoming = [self.mixer.contract.linear.weight, *self.mlp.first_weights]
            mixed, state = self.mixer.mix(expanded, batch, state, upcoming)
            if wanted is not None:
                x, mixed = x.take(wanted), mixed.take(wanted)
            x = self._after(self.mixer.contract(mixed, onto=x), self.mixer_norm)
        with jax.named_scope("mlp"):
            x = self._after(self.mlp(self._before(x, self.mlp_norm)), self.mlp_norm)
        if self.input_gate is not None:
            assert own_input is not None
            x = self.input_gate(x, own_input if wanted is None else own_input.take(wanted))
        return x if self.scale is None else Sum.of(x.total() * self.scale, x.dtype), state

    def _before(self, x: Sum, norm: Norm) -> Sum:
        return x.normed(norm) if self.pre_norm else x

    def _after(self, x: Sum, norm: Norm) -> Sum:
        return x if self.pre_norm else Sum.of(norm(x.total()), x.dtype)
