"""Fails a test on a deprecation that a library logs. pyproject.toml does so for warnings."""

import logging

import pytest

# Not the root logger, since bidroute says more to a program that has a handler there.
_LOGGERS = "torch", "transformers", "huggingface_hub", "lightning.pytorch"
# What other libraries cause among themselves.
_NOT_OURS = (
    "Calling register_constant() on Enum subclasses",  # torchao, as it is imported
    "Passing `generation_config` together with",  # Whisper's `generate`, to that of its base class
)


class Collector(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        message = record.getMessage()
        if "deprecat" in message.lower() and not any(each in message for each in _NOT_OURS):
            self.messages.append(message)


@pytest.fixture(autouse=True)
def logged_deprecations():
    collector, loggers = Collector(), [logging.getLogger(name) for name in _LOGGERS]
    for logger in loggers:
        logger.addHandler(collector)
    yield collector.messages
    for logger in loggers:
        logger.removeHandler(collector)
    assert not collector.messages
