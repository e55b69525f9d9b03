"""Import this before ONNX Runtime, OpenVINO or NNCF, which send telemetry as they load."""

import os

os.environ |= {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",  # NNCF sends through the same package.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}
