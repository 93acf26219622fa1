"""`python -m qjax`."""

from qjax.cli import main

main()
