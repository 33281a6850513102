import numpy as np
import pytest
from support import unit

from embedstore import Classifier


@pytest.fixture
def classifier(tiny_model):
    return Classifier(classes=["owl", "hen"], templates="bare", model=tiny_model, precision="float32")


def test_a_matrix_of_vectors_is_not_taken_for_a_picture(classifier):
    raw = np.random.default_rng(0).normal(size=(220, 32))
    of_another_model = np.random.default_rng(0).normal(size=(220, 512))
    matrices = [unit(raw), unit(raw[:1]), raw.astype(np.float16), (raw * 30).astype(np.int8), of_another_model]
    for matrix in matrices:
        (row,) = classifier.predict(matrix).to_pylist()
        assert row["prediction"] is None
        assert row["error"].startswith(f"a matrix of vectors {matrix.shape}")


def test_a_grey_picture_as_wide_as_a_vector_is_still_a_picture(classifier):
    ramp = np.add.outer(np.linspace(0, 0.5, 40), np.linspace(0, 0.5, 32))
    for picture in (ramp, ramp - 0.5, np.zeros((40, 32)), (ramp * 255).astype(np.uint8)):
        answer = classifier.predict(picture)
        assert answer["error"].to_pylist() == [None]
        assert answer.equals(classifier.predict(picture[..., None]))
