"""qjax's own format: canonical packed arrays in Orbax, described by a manifest. docs/saving.md is its specification.

Every later release must read what this one writes. tests/data has folders of each version, which are never remade.
"""
