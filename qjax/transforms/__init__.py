"""Pure functions of a model, for use under the user's own `jit`, `grad` and `vmap`."""
