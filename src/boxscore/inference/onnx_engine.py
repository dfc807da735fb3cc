"""The engine that runs an ONNX graph on ONNX Runtime: every model's on CPUs, and an imported one on GPUs."""

from functools import cached_property

import numpy as np
import onnxruntime

from boxscore.core.boxes import Detections, concat_detections
from boxscore.errors import BoxscoreError
from boxscore.inference.cpu_features import detect_cpu_features
from boxscore.inference.engines import Engine
from boxscore.models.spec import MAX_DETECTIONS_NAME

_OUTPUT_NAMES = ["boxes", "scores", "labels"]
_LOG_SEVERITY_ERROR = 3
_CPU_PROVIDER, _CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


def has_cuda_provider() -> bool:
    """Return whether the installed ONNX Runtime is the package `onnxruntime-gpu`."""
    return _CUDA_PROVIDER in onnxruntime.get_available_providers()


class OnnxEngine(Engine):
    def __init__(self, graph: bytes, threads: int = 1, *, on_gpu: bool = False) -> None:
        self._graph, self._on_gpu = graph, on_gpu
        self._options = onnxruntime.SessionOptions()
        self._options.intra_op_num_threads = threads
        self._options.inter_op_num_threads = 1
        self._options.log_severity_level = _LOG_SEVERITY_ERROR
        self._session = self._create_session(graph)
        # The int8 graphs of boxscore 0.2.0 and 0.3.0, which alone have no producer_name, have 8-bit weights.
        # Without VNNI those saturate in ONNX Runtime's default kernels, so select its slower, exact ones.
        if not self._session.get_modelmeta().producer_name and "vnni" not in detect_cpu_features():
            self._options.add_session_config_entry("session.x64quantprecision", "1")
            self._session = self._create_session(graph)
        self._input_type = np.float32 if self._session.get_inputs()[0].type == "tensor(float)" else np.uint8

    def __call__(self, pixels: np.ndarray, max_detections: int | None = None) -> Detections:
        """Return detections in input pixels for `pixels` (N, H, W, 3) in [0, 255].

        `max_detections` overrides the number of output slots, unless the graph has a fixed number.
        """
        session, overrides = self._session, {}
        if max_detections is not None and self._overridable_session:
            session = self._overridable_session
            overrides = {MAX_DETECTIONS_NAME: np.array(max_detections, np.int64)}
        pixels = pixels.astype(self._input_type, copy=False)
        # A batch of one image fits the CPU cache, and makes its result independent of the other images.
        outputs = [session.run(_OUTPUT_NAMES, {"images": image[None], **overrides}) for image in pixels]
        return concat_detections(Detections(*output) for output in outputs)

    @cached_property
    def _overridable_session(self) -> onnxruntime.InferenceSession | None:
        """A session whose `max_detections` is an input. The default session folds it as a constant."""
        import onnx  # slow to import, and only crowded images need it

        model = onnx.load_from_string(self._graph)
        if all(tensor.name != MAX_DETECTIONS_NAME for tensor in model.graph.initializer):
            return None
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(MAX_DETECTIONS_NAME, onnx.TensorProto.INT64, [])
        )
        return self._create_session(model.SerializeToString())

    def _create_session(self, graph: bytes) -> onnxruntime.InferenceSession:
        if not self._on_gpu:
            return onnxruntime.InferenceSession(graph, self._options, providers=[_CPU_PROVIDER])
        if has_cuda_provider():
            onnxruntime.preload_dlls()  # the CUDA libraries that are installed with torch
        # TF32 keeps 10 bits of each factor, which would move boxes from where a CPU puts them.
        providers = [(_CUDA_PROVIDER, {"use_tf32": "0"}), _CPU_PROVIDER]
        session = onnxruntime.InferenceSession(graph, self._options, providers=providers)
        if _CUDA_PROVIDER not in session.get_providers():  # ONNX Runtime only logs this failure
            raise BoxscoreError(
                f"ONNX Runtime could not load its {_CUDA_PROVIDER}. Install the onnxruntime-gpu for torch's "
                "CUDA version on every node, or replace it with onnxruntime to run imported models on CPUs."
            )
        return session
