"""qjax's own format: canonical packed arrays in Orbax, described by a manifest. docs/saving.md is its specification.

Every later release must read what this one writes. So each stored key is spelled out here, and none is taken from
a dataclass's fields, which are free to change.
"""
