import numpy as np
import pytest
import torch
import transformers as tf
from support import prototypes, put, unit

from embedstore import Classifier, EmbedstoreError, build_prototypes, info
from embedstore.models.checkpoint import open_checkpoint
from embedstore.models.text_encoder import PromptEncoder
from embedstore.models.tokenizer import canonical
from embedstore.prompts.vocabulary import WORDS
from embedstore.storage.cache import Cache

NAMES = ["3.5 mm", "C++", "C#", "A-", "A+", "1/2 in", "16:9", "3-5", "-5", ".22", "5'", '5"', "<5", ">5", "$5", "5%"]


@pytest.mark.parametrize("name", [*NAMES, "R&B", ".NET", "1,5 l", "5'10\"", "+/-5"])
def test_the_punctuation_of_a_name_is_kept(name):
    assert canonical(f"A photo of a {name}.") == f"a photo of a {name.lower()}"
    assert canonical(f"{name}, close-up") == f"{name.lower()} closeup"


@pytest.mark.parametrize(
    ("prompt", "cleaned"),
    [
        ("St. Bernard (a dog), potter's wheel; T-shirt!", "st bernard a dog potters wheel tshirt"),
        ('a sign: "route 66"... of the 1990\'s?', "a sign route 66 of the 1990s"),
        ("box / carton - salt & pepper -- an F-16", "box carton salt pepper an f16"),
        ("an <eos> or </s>", "an eos or s"),
    ],
)
def test_sentence_punctuation_and_special_tokens_are_deleted(prompt, cleaned):
    assert canonical(prompt) == cleaned


def test_the_vocabulary_is_cleaned_as_it_was_for_its_shipped_vectors():
    assert [canonical(word) for word in WORDS] == [word.replace("-", "") for word in WORDS]


def test_the_model_reads_the_punctuation_of_names(tiny_model, tmp_path):
    names = ["3.5 mm", "35 mm", "C++", "C#"]
    build_prototypes(out=tmp_path / "index", classes=names, template=["{}."], model=tiny_model, precision="float32")
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny_model)
    ids = tokenizer([name.lower() for name in names], padding="max_length", max_length=64)["input_ids"]
    with torch.no_grad():
        expected = tf.AutoModel.from_pretrained(tiny_model).text_model(torch.tensor(ids)).pooler_output.numpy()
    np.testing.assert_allclose(prototypes(tmp_path / "index"), unit(expected), atol=1e-5)


def test_a_vector_that_an_earlier_release_cached_is_not_used(tiny_model):
    checkpoint = open_checkpoint(str(tiny_model))
    stale = np.ones(checkpoint.dimension, np.float32)
    Cache(f"prompts-v2-{checkpoint.space.id[:32]}-float32").put({"C++": b"\0" + stale.tobytes()})
    vectors = PromptEncoder(checkpoint, precision="float32").embed(["C++", "c++"])
    np.testing.assert_allclose(vectors[0], vectors[1], atol=1e-5)


@pytest.mark.parametrize(
    "pair", [("re-sign", "resign"), ("猫", "犬"), ("x" * 64 + "a", "x" * 64 + "b")], ids=["cleaned", "unknown", "cut"]
)
@pytest.mark.parametrize("fast", [False, True])
def test_classes_that_are_the_same_tokens_are_refused_even_from_the_cache(pair, fast, tiny_model, tmp_path):
    options = {"template": [f"{letter} {{}}" for letter in "abcdefghijkl"], "model": tiny_model, "precision": "float32"}
    for _ in range(2):
        with pytest.raises(EmbedstoreError, match=f"cannot tell the classes '{pair[0]}', '{pair[1]}' apart"):
            build_prototypes(out=tmp_path / "index", classes=["owl", "hen", "fox", *pair], fast=fast, **options)


def test_one_template_that_tells_classes_apart_is_enough(tiny_model):
    options = {"classes": ["owl", "hen"], "model": tiny_model, "precision": "float32"}
    too_long = "x" * 64 + " {}"
    Classifier(template=[too_long, "a {}"], **options)
    with pytest.raises(EmbedstoreError, match="cannot tell the classes 'owl', 'hen' apart"):
        Classifier(template=[too_long], **options)


def test_a_list_that_repeats_a_name_as_imagenet_does_still_builds(tiny_model, tmp_path):
    classes = put(tmp_path / "classes.csv", "id,name\n134,crane\n517,crane\n264,Cardigan\n474,cardigan\n")
    build_prototypes(out=tmp_path / "index", classes=classes, templates="single", model=tiny_model)
    assert info(tmp_path / "index").classes == ["134", "517", "264", "474"]
