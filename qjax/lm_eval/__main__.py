"""The harness's own command. Importing this package has registered the model."""

from lm_eval.__main__ import cli_evaluate

if __name__ == "__main__":
    cli_evaluate()
