"""The stock model in other precisions and runtimes, each set up as its own docs advise.

A rival is called like the model, with a batch's tensors by name, and returns outputs by name.
"""

import copy
import logging
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mute_telemetry  # noqa: F401
import onnxruntime as ort
import torch
import torch.nn.functional as F
from timing import interleaved
from torch import Tensor, nn

type Batch = dict[str, Tensor]
type Rival = Callable[..., Mapping[str, Tensor]]

FLOAT, BFLOAT = "torch float32", "torch bfloat16"
ORT, DYNAMIC, STATIC = "ONNX Runtime int8", "OpenVINO dynamic int8", "OpenVINO static int8"
FILES = {ORT: "int8.onnx", DYNAMIC: "dynamic.xml", STATIC: "static.xml"}

CPU = torch.cpu.get_capabilities()
HAS_BFLOAT16 = any(CPU.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
LACKS_VNNI = CPU["architecture"] == "x86_64" and not (CPU["avx_vnni"] or CPU["avx512_vnni"])


def build(model: nn.Module, samples: list[Batch], example: Batch, folder: Path) -> None:
    """Write the files that `folder` lacks. `samples` are training data, to calibrate on."""
    builders = {ORT: partial(onnx_int8, config=model.config, example=example)}
    if find_spec("openvino") and find_spec("nncf"):
        builders |= {DYNAMIC: dynamic_int8, STATIC: partial(static_int8, samples=samples)}
    missing = [name for name in builders if not (folder / FILES[name]).exists()]
    if not missing:
        return
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch:
        export(model, example, source := Path(scratch, "float.onnx"))
        for name in missing:
            builders[name](source, folder / FILES[name])


def load(model: nn.Module, folder: Path) -> dict[str, Rival]:
    """The rivals that can run here, on as many threads as torch has now."""
    found: dict[str, Rival] = {FLOAT: model}
    if HAS_BFLOAT16:
        found[BFLOAT] = in_bfloat16(model)
    found[ORT] = in_onnx_runtime(folder / FILES[ORT])
    if find_spec("openvino") and (folder / FILES[STATIC]).exists():
        found |= {name: in_openvino(folder / FILES[name]) for name in (DYNAMIC, STATIC)}
    return found


def caveats() -> list[str]:
    """What the rivals lack on this machine."""
    found = []
    if not HAS_BFLOAT16:
        layer = {dtype: torch.randn(256, 256).to(dtype) for dtype in (torch.float, torch.bfloat16)}
        calls = {dtype: partial(F.linear, x, x) for dtype, x in layer.items()}
        full, half = interleaved(calls, lambda: None, seconds=0).values()
        found.append(f"bfloat16 is emulated: a small product takes {half / full:.1f}× as long.")
    if LACKS_VNNI:
        found.append("Without VNNI, OpenVINO's dynamic int8 multiplies in float32.")
    if not find_spec("openvino"):
        found.append("OpenVINO is left out. Install the extra `rivals`.")
    return found


def in_bfloat16(model: nn.Module) -> Rival:
    model = copy.deepcopy(model).bfloat16()

    def call(**batch: Tensor) -> Batch:
        cast = {name: t.bfloat16() if t.is_floating_point() else t for name, t in batch.items()}
        return {name: t.float() for name, t in model(**cast).items()}

    return call


class Positional(nn.Module):
    """A model as an exporter wants it: tensors in and out, in order."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model(**dict(zip(self.names, tensors, strict=True))).values())


def export(model: nn.Module, example: Batch, path: Path) -> None:
    """Trace eager attention: ONNX Runtime's attention fusion recognises no other graph."""
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    axes = {0: "batch", 1: "length"} if "input_ids" in example else {0: "batch"}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Positional(model, list(example)).eval(),
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=list(model(**example)),
            dynamic_axes=dict.fromkeys(example, axes),
            dynamo=False,
        )


def onnx_int8(source: Path, target: Path, config: Any, example: Batch) -> None:
    """Dynamic int8, after the usual pre-processing or the transformer optimiser: the faster."""
    from onnx import TensorProto
    from onnxruntime.quantization import quant_pre_process, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    paths = {name: source.with_stem(name) for name in ("pre-processed", "fused")}
    # Symbolic shape inference fails on the attention masks of text.
    quant_pre_process(source, paths["pre-processed"], skip_symbolic_shape="input_ids" in example)
    kind = {"vit": "vit", "whisper": "bart", "t5": "t5"}.get(config.model_type, "bert")
    fused = optimize_model(str(source), kind, config.num_attention_heads, config.hidden_size)
    fused.save_model_to_file(str(paths["fused"]))
    for path in paths.values():
        quantize_dynamic(
            path,
            path,
            ["MatMul", "Attention"],
            per_channel=True,
            reduce_range=LACKS_VNNI,
            extra_options={"DefaultTensorType": TensorProto.FLOAT},
        )
    calls = {name: partial(called, in_onnx_runtime(path)) for name, path in paths.items()}
    times = interleaved(calls, lambda: example, seconds=4, warm_up=1, rounds=2)
    print(f"{ORT}, ms: {times}", flush=True)
    paths[min(times, key=times.get)].move(target)


def in_onnx_runtime(path: Path) -> Rival:
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls only
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    inputs = [each.name for each in session.get_inputs()]
    names = [each.name for each in session.get_outputs()]

    def call(**batch: Tensor) -> Batch:
        outputs = session.run(names, arrays(inputs, batch))
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    return call


def dynamic_int8(source: Path, target: Path) -> None:
    """int8 weights. The CPU plugin then quantises activations by default, in groups of 32."""
    import nncf
    import openvino as ov

    nncf.set_log_level(logging.ERROR)
    ov.save_model(nncf.compress_weights(ov.convert_model(source)), target, compress_to_fp16=False)


def static_int8(source: Path, target: Path, samples: list[Batch]) -> None:
    """NNCF's int8 for transformers, with SmoothQuant.

    Without VNNI products can overflow. NNCF advises 7-bit weights in the first layer, or in all
    if that loses too much, so this keeps whichever is nearer to the float model.
    """
    import nncf
    import openvino as ov

    nncf.set_log_level(logging.ERROR)
    checked = samples[:: max(len(samples) // 8, 4)]

    def outputs(graph: Any) -> Tensor:
        call = in_openvino(graph)
        return torch.cat([next(iter(call(**each).values())).flatten() for each in checked])

    fixes, exported = nncf.OverflowFix, ov.convert_model(source)
    inputs = [each.any_name for each in exported.inputs]
    graphs = {
        fix: nncf.quantize(
            exported.clone(),
            nncf.Dataset(samples, partial(arrays, inputs)),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=len(samples),
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
        )
        for fix in ([fixes.FIRST_LAYER, fixes.ENABLE] if LACKS_VNNI else [fixes.DISABLE])
    }
    exact = outputs(exported)
    errors = {fix: float((outputs(g) - exact).norm() / exact.norm()) for fix, g in graphs.items()}
    print(f"{STATIC}, on {len(samples)} samples, relative errors: {errors}", flush=True)
    ov.save_model(graphs[min(errors, key=errors.get)], target, compress_to_fp16=False)


@cache
def openvino_core() -> Any:
    """One for the process. Cores freed out of order leave an unmapped stack for signals."""
    import openvino as ov

    return ov.Core()


def in_openvino(graph: Any) -> Rival:
    """`graph` is a file or an OpenVINO model."""
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # It shares the cores with other runtimes.
    }
    compiled = openvino_core().compile_model(graph, "CPU", options)
    request, names = compiled.create_infer_request(), [each.any_name for each in compiled.outputs]
    inputs = [each.any_name for each in compiled.inputs]

    def call(**batch: Tensor) -> Batch:
        outputs = request.infer(arrays(inputs, batch), share_inputs=True).to_tuple()
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    return call


def arrays(inputs: list[str], batch: Batch) -> dict[str, Any]:
    """Only a file's own `inputs`: an export drops those that the model ignores."""
    return {name: batch[name].numpy() for name in inputs}


def called(model: Rival, batch: Batch) -> Mapping[str, Tensor]:
    return model(**batch)
