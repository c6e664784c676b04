"""OpenVINO, imported so that it sends no telemetry."""

import sys

# With this package blocked, OpenVINO uses an empty stub instead.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
import openvino as ov  # noqa: E402

__all__ = ["ov"]
