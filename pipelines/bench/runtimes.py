"""The image tower on OpenVINO and ONNX Runtime, set up as their manuals advise for throughput.

python -m pipelines.bench.runtimes MODEL CALIBRATION_IMAGES FOLDER

That converts and quantises the model, which the benchmark does not count as time.
"""

import os
import sys
from pathlib import Path

import numpy as np

sys.modules["openvino_telemetry"] = None  # without that package, OpenVINO and NNCF report nothing
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

BATCH = 4


def batches(paths):
    """Normalised [BATCH, 3, 224, 224], as SigLIP's processor makes them."""
    from PIL import Image

    for start in range(0, len(paths), BATCH):
        images = [Image.open(path).convert("RGB").resize((224, 224), 2) for path in paths[start : start + BATCH]]
        yield np.ascontiguousarray(np.stack(images).transpose(0, 3, 1, 2), np.float32) / 127.5 - 1


def openvino(folder, paths, device, log, file):
    import openvino as ov

    def done(request, n):
        vectors[n] = request.get_output_tensor().data.copy()
        log.tick(BATCH)

    vectors = {}
    queue = ov.AsyncInferQueue(ov.compile_model(f"{folder}/{file}", "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"}))
    queue.set_callback(done)
    for n, pixels in enumerate(batches(paths)):
        queue.start_async([pixels], n)
    queue.wait_all()
    return np.concatenate([vectors[n] for n in sorted(vectors)])


def onnx_runtime(folder, paths, device, log, file):
    import onnxruntime

    session, vectors = onnxruntime.InferenceSession(f"{folder}/{file}"), []
    for pixels in batches(paths):
        vectors += session.run(None, {"pixels": pixels})
        log.tick(BATCH)
    return np.concatenate(vectors)


def convert(model, paths, folder):
    import nncf
    import openvino as ov
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModel

    class Tower(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.vision = AutoModel.from_pretrained(model).vision_model

        def forward(self, pixels):
            return self.vision(pixels).pooler_output

    tower, example = Tower().eval(), torch.from_numpy(next(batches(paths)))
    converted = ov.convert_model(tower, example_input=example, input=[example.shape])
    ov.save_model(converted, folder / "float.xml", compress_to_fp16=False)
    calibration = nncf.Dataset(list(batches(paths)))
    ov.save_model(nncf.quantize(converted, calibration, model_type=nncf.ModelType.TRANSFORMER), folder / "int8.xml")

    torch.onnx.export(tower, example, folder / "plain.onnx", input_names=["pixels"], external_data=False)
    optimize_model(str(folder / "plain.onnx"), "vit").save_model_to_file(str(folder / "float.onnx"))
    options = {"per_channel": True, "op_types_to_quantize": ["MatMul", "Attention"]}
    quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", **options, extra_options={"DefaultTensorType": 1})


if __name__ == "__main__":
    model, images, folder = map(Path, sys.argv[1:])
    folder.mkdir(exist_ok=True)
    convert(model, sorted(images.iterdir()), folder)
