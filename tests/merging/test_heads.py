import json

import pytest
import transformers as tf

import adapterctl
from tests.support.files import WEIGHTS, edit_tensors, read_json, tensors_of
from tests.support.zoo import Tiny

TASKS = {
    "SEQ_CLS": (tf.AutoModelForSequenceClassification, 3),
    "TOKEN_CLS": (tf.AutoModelForTokenClassification, 7),
    "QUESTION_ANS": (tf.AutoModelForQuestionAnswering, 2),
}


def train_head(base, folder, task, **settings):
    kind, labels = TASKS[task]
    model = base.load(model_class=kind, num_labels=labels)
    return base.train(folder, model=model, task_type=task, **settings)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        *((family, task) for family in ("gpt2", "roberta", "distilbert") for task in TASKS),
        *((family, task) for family in ("llama", "qwen3") for task in ("SEQ_CLS", "TOKEN_CLS")),
    ],
)
def test_a_new_head_gives_the_right_class_and_labels(family, task, tiny, tmp_path, out):
    base = tiny(family)
    trained = train_head(base, tmp_path / "adapter", task)
    base.assert_merges(trained, out)
    config = tf.AutoConfig.from_pretrained(out)
    assert config.architectures == [trained.model_class.__name__]
    assert config.num_labels == TASKS[task][1]


@pytest.mark.parametrize(("family", "body"), [("bert", "BertModel"), ("gpt2", "GPT2Model")])
def test_a_bare_body_gets_its_prefix_beside_a_head(family, body, tmp_path, out):
    base = Tiny(family, tmp_path / "base", model_class=body)
    trained = train_head(base, tmp_path / "adapter", "SEQ_CLS")
    base.assert_merges(trained, out)
    assert tensors_of(out).keys() == base.load(out, trained.model_class).state_dict().keys()


@pytest.mark.parametrize("body", ["ViTModel", "ViTForImageClassification"])
def test_an_image_classifier_with_other_labels(body, tmp_path, out):
    base = Tiny("vit", tmp_path / "base", model_class=body)
    model = base.load(
        None, tf.ViTForImageClassification, num_labels=3, ignore_mismatched_sizes=True
    )
    trained = base.train(tmp_path / "adapter", model=model, modules_to_save=["classifier"])
    labels = {"0": "cat", "1": "dog", "2": "eel"}
    (trained.folder / "config.json").write_text(json.dumps({"id2label": labels}))
    base.assert_merges(trained, out)
    config = read_json(out / "config.json")
    assert (config["id2label"], config["label2id"]["eel"]) == (labels, 2)


def test_an_encoder_adapter_leaves_the_bases_class_alone(tiny, tmp_path, out):
    base = tiny("roberta")
    model = base.load(model_class=tf.RobertaModel)
    trained = base.train(tmp_path / "adapter", model=model, task_type="FEATURE_EXTRACTION")
    adapterctl.merge(trained.folder, out)
    assert read_json(out / "config.json")["architectures"] == ["RobertaForMaskedLM"]
    assert base.logits(base.load(out, tf.RobertaModel)).allclose(trained.logits, atol=1e-4)
    assert adapterctl.verify(out).passed


def test_a_head_that_was_never_saved_is_an_error(llama, tmp_path, out):
    trained = train_head(llama, tmp_path / "adapter", "SEQ_CLS")
    edit_tensors(trained.folder / WEIGHTS, lambda t: t.pop("base_model.model.score.weight"))
    with pytest.raises(adapterctl.InputError, match=r"needs score\.weight.*never saved"):
        adapterctl.merge(trained.folder, out)


def test_a_pooler_that_started_at_random_is_an_error(tiny, tmp_path, out):
    trained = train_head(tiny("bert"), tmp_path / "adapter", "SEQ_CLS")
    with pytest.raises(adapterctl.InputError, match="pooler"):
        adapterctl.merge(trained.folder, out)


def test_a_body_that_transformers_never_loaded_is_an_error(llama, tmp_path, out):
    """LlamaForQuestionAnswering looks for its body under a prefix that no Llama checkpoint has."""
    trained = train_head(llama, tmp_path / "adapter", "QUESTION_ANS")
    with pytest.raises(adapterctl.InputError, match="at random"):
        adapterctl.merge(trained.folder, out)


def test_a_vocabulary_that_only_one_table_follows_is_an_error(tiny, tmp_path, out):
    base = tiny("qwen3")
    model = base.load()
    model.resize_token_embeddings(80, mean_resizing=False)
    trained = base.train(tmp_path / "adapter", model=model)
    edit_tensors(trained.folder / WEIGHTS, lambda t: t.pop("base_model.model.lm_head.weight"))
    with pytest.raises(adapterctl.InputError, match=r"lm_head\.weight was not saved"):
        adapterctl.merge(trained.folder, out)
