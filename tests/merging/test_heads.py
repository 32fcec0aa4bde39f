import json
import shutil

import peft
import pytest
import transformers as tf

import adapterctl
from tests.support.files import (
    WEIGHTS,
    edit_json,
    edit_tensors,
    read_json,
    rename_tensors,
    tensors_of,
)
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


@pytest.mark.parametrize("task", ["SEQ_CLS", "TOKEN_CLS"])
def test_a_head_beside_trained_biases_which_peft_saves_twice(task, tiny, tmp_path, out):
    base = tiny("roberta")
    base.assert_merges(train_head(base, tmp_path / "adapter", task, bias="all"), out)


def test_biases_saved_before_peft_had_base_layers(tiny, tmp_path, out):
    base = tiny("bert")
    trained = base.train(tmp_path / "adapter", bias="lora_only")
    rename_tensors(trained.folder / WEIGHTS, lambda key: key.replace(".base_layer", ""))
    base.assert_merges(trained, out)


@pytest.mark.parametrize("task", [None, "SEQ_CLS"])
def test_an_audio_classifier_needs_its_whole_head(task, tiny, tmp_path, out):
    base = tiny("whisper")

    def train(folder, saved):
        model = base.load(model_class=tf.WhisperForAudioClassification, num_labels=4)
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=saved)
        peft.get_peft_model(model, config).save_pretrained(folder)
        edit_tensors(folder / WEIGHTS, lambda t: {k: v + 0.01 for k, v in t.items()})
        if task:
            edit_json(folder / "adapter_config.json", task_type=task, auto_mapping=None)
        return folder

    with pytest.raises(adapterctl.InputError, match=r"projector\.weight"):
        adapterctl.merge(train(tmp_path / "partial", ["classifier"]), out)
    adapterctl.merge(train(tmp_path / "whole", ["classifier", "projector"]), out)
    assert read_json(out / "config.json")["architectures"] == ["WhisperForAudioClassification"]
    assert adapterctl.verify(out).passed


def test_an_early_config_that_names_no_class_is_known_by_its_head(tmp_path, out):
    base = Tiny("vit", tmp_path / "base", model_class="ViTModel")
    model = base.load(None, tf.ViTForImageClassification, num_labels=3)
    trained = base.train(tmp_path / "adapter", model=model, modules_to_save=["classifier"])
    edit_json(trained.folder / "adapter_config.json", auto_mapping=None)
    base.assert_merges(trained, out)


def test_a_head_that_fits_two_classes_asks_for_the_task(tmp_path, out):
    base = Tiny("bert", tmp_path / "base", model_class="BertModel")
    trained = train_head(base, tmp_path / "adapter", "SEQ_CLS")
    edit_json(trained.folder / "adapter_config.json", task_type=None)
    with pytest.raises(adapterctl.InputError, match="SEQ_CLS or TOKEN_CLS"):
        adapterctl.merge(trained.folder, out)


def test_an_idle_update_on_a_pooler_that_the_base_lacks_is_no_obstacle(tiny, tmp_path, out):
    base = tiny("roberta")
    model = base.load(model_class=tf.RobertaModel)
    trained = base.train(tmp_path / "adapter", model=model, target_modules=["dense"])
    with pytest.raises(adapterctl.InputError, match="pooler"):
        adapterctl.merge(trained.folder, out)
    edit_tensors(
        trained.folder / WEIGHTS, lambda t: t["base_model.model.pooler.dense.lora_B.weight"].zero_()
    )
    adapterctl.merge(trained.folder, out)
    assert base.logits(base.load(out, tf.RobertaModel)).allclose(trained.logits, atol=1e-4)


def test_another_task_does_not_inherit_the_old_labels(tmp_path, out):
    names = {"id2label": {0: "O", 1: "B", 2: "I"}}
    base = Tiny("gpt2", tmp_path / "base", model_class="GPT2ForTokenClassification", **names)
    trained = train_head(base, tmp_path / "adapter", "SEQ_CLS")
    padding = {"pad_token": "<pad>", "added_tokens_decoder": {"2": {"content": "<pad>"}}}
    (trained.folder / "tokenizer_config.json").write_text(json.dumps(padding))
    adapterctl.merge(trained.folder, out)
    config = read_json(out / "config.json")
    assert (config["id2label"]["0"], config["pad_token_id"]) == ("LABEL_0", 2)
    shutil.rmtree(out / ".adapterctl")
    edit_json(out / "config.json", architectures=["GPT2LMHeadModel"])
    with pytest.raises(adapterctl.VerificationError, match="architectures"):
        adapterctl.verify(out, adapters=trained.folder)


def test_an_embedding_with_more_rows_than_the_head_is_no_resize(tiny, tmp_path, out):
    base = tiny("mllama")
    trained = base.train(tmp_path / "adapter", modules_to_save=["embed_tokens", "lm_head"])
    adapterctl.merge(trained.folder, out)
    base.assert_behaves_like(out, trained)
    assert read_json(out / "config.json") == read_json(base.folder / "config.json")
