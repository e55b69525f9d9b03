"""The example's language model, made small, as a script for torchrun."""

import language_model
from jsonargparse import auto_cli

EXPERTS = 16

if __name__ == "__main__":
    language_model.BATCH, language_model.LAYERS, language_model.EXPERTS = 4, 2, EXPERTS
    auto_cli(language_model.main, as_positional=False)
