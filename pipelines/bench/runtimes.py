"""Runs the image tower on OpenVINO and ONNX Runtime, set up as their manuals advise for throughput.

python -m pipelines.bench.runtimes MODEL CALIBRATION_IMAGES FOLDER

That converts and quantises the model, which the benchmark does not count as time.
"""

import os
import sys
from pathlib import Path

import numpy as np

sys.modules["openvino_telemetry"] = None  # without that package, OpenVINO and NNCF report nothing
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

BATCH_SIZE = 4


def read_batches(paths):
    """Yields normalised pixels as [BATCH_SIZE, 3, 224, 224], the way SigLIP's processor makes them."""
    from PIL import Image

    for start in range(0, len(paths), BATCH_SIZE):
        batch = paths[start : start + BATCH_SIZE]
        images = [Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR) for path in batch]
        channels_first = np.stack(images).transpose(0, 3, 1, 2)
        yield np.ascontiguousarray(channels_first, np.float32) / 127.5 - 1


def openvino(folder, paths, device, log, file):
    """Encodes the images with OpenVINO, which works on several batches at once."""
    import openvino as ov

    vectors_by_batch = {}

    def on_finished(request, batch_number):
        vectors_by_batch[batch_number] = request.get_output_tensor().data.copy()
        log.tick(BATCH_SIZE)

    model = ov.compile_model(f"{folder}/{file}", "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
    queue = ov.AsyncInferQueue(model)
    queue.set_callback(on_finished)
    for batch_number, pixels in enumerate(read_batches(paths)):
        queue.start_async([pixels], batch_number)
    queue.wait_all()
    return np.concatenate([vectors_by_batch[number] for number in sorted(vectors_by_batch)])


def onnx_runtime(folder, paths, device, log, file):
    """Encodes the images with ONNX Runtime, one batch after another."""
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{folder}/{file}")
    vectors = []
    for pixels in read_batches(paths):
        vectors.extend(session.run(None, {"pixels": pixels}))
        log.tick(BATCH_SIZE)
    return np.concatenate(vectors)


def convert(model, paths, folder):
    """Writes a float and an int8 version of the image tower for each runtime. `paths` calibrate OpenVINO's int8."""
    import nncf
    import openvino as ov
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModel

    class Tower(torch.nn.Module):
        """Wraps the image tower so that it returns a plain tensor."""

        def __init__(self):
            super().__init__()
            self.vision = AutoModel.from_pretrained(model).vision_model

        def forward(self, pixels):
            return self.vision(pixels).pooler_output

    tower = Tower().eval()
    example = torch.from_numpy(next(read_batches(paths)))

    converted = ov.convert_model(tower, example_input=example, input=[example.shape])
    ov.save_model(converted, folder / "float.xml", compress_to_fp16=False)
    calibration = nncf.Dataset(list(read_batches(paths)))
    quantised = nncf.quantize(converted, calibration, model_type=nncf.ModelType.TRANSFORMER)
    ov.save_model(quantised, folder / "int8.xml")

    torch.onnx.export(tower, example, folder / "plain.onnx", input_names=["pixels"], external_data=False)
    optimised = optimize_model(str(folder / "plain.onnx"), "vit")
    optimised.save_model_to_file(str(folder / "float.onnx"))
    quantize_dynamic(
        folder / "float.onnx",
        folder / "int8.onnx",
        per_channel=True,
        op_types_to_quantize=["MatMul", "Attention"],
        extra_options={"DefaultTensorType": 1},  # 1 is ONNX's code for float32
    )


if __name__ == "__main__":
    model, images, folder = map(Path, sys.argv[1:])
    folder.mkdir(exist_ok=True)
    convert(model, sorted(images.iterdir()), folder)
