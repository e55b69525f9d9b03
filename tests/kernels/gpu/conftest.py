import numpy as np
import pytest


@pytest.fixture(autouse=True)
def triton_kernels(seeded_on_the_device, monkeypatch):
    """Switch the kernels on, and teach the interpreter to multiply bfloat16."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    tl, dot = interpreter.tl, interpreter.InterpreterBuilder.create_dot

    def widened(t):
        if t.dtype.scalar != tl.bfloat16:
            return t
        return interpreter.TensorHandle(
            (t.data.astype(np.uint32) << 16).view(np.float32), tl.float32
        )

    monkeypatch.setattr(
        interpreter.InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest),
    )
    pytest.importorskip("bidroute.kernels").use_triton()
