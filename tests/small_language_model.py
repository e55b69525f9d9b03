"""The example's language model on small batches, as a script for torchrun."""

import language_model
from jsonargparse import auto_cli

if __name__ == "__main__":
    language_model.BATCH = 4
    auto_cli(language_model.main, as_positional=False)
