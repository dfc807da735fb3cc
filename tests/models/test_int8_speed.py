import numpy as np
import onnx.parser
import pytest

from boxscore.models.int8 import quantize_model

GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
network (uint8[batch, 16, 16, 3] images) => (float[batch, C, 8, 8] logits) {{
    [cast] pixels = Cast<to = 1>(images)
    [transpose] planes = Transpose<perm = [0, 3, 1, 2]>(pixels)
    [stem] a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(planes, stem_weight)
    [first_activation] b = {activation}(a)
    [hidden] c = Conv(b, hidden_weight)
    [second_activation] d = {activation}(c)
    [predict] logits = Conv(d, predict_weight)
}}
"""


@pytest.mark.parametrize(
    ("activation", "width", "expected"),
    [
        ("Relu", 512, {"avx2", "vnni", "dotprod"}),
        ("HardSwish", 512, {"vnni", "dotprod"}),
        ("HardSwish", 256, set()),
    ],
)
def test_conversions_to_float32_restrict_the_cpus_that_run_int8(activation, width, expected):
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(GRAPH.format(activation=activation))
    shapes = {"stem": (width, 3, 3, 3), "hidden": (width, width, 1, 1), "predict": (4, width, 1, 1)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(rng.normal(size=shape).astype(np.float32), f"{name}_weight")
        for name, shape in shapes.items()
    )
    images = rng.integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    assert set(quantize_model(model.SerializeToString(), images).cpu_features) == expected
