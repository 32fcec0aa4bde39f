"""No adapter of a fleet may leave anything in the base that the next one runs on."""

import peft
import pytest

from tests.evaluation.test_fleet import fleet_of, scores_of
from tests.support.language import text_task, write_suite
from tests.support.zoo import VOCABULARY, shake


def with_other_embedding(base, rows, seed):
    (model := base.load()).resize_token_embeddings(rows, mean_resizing=False)
    shake([model.get_input_embeddings().weight], 0.3, seed)
    return model


@pytest.mark.parametrize("rows", [VOCABULARY, VOCABULARY + 3])
def test_a_saved_embedding_does_not_reach_the_next_adapter(base, rows, tmp_path, monkeypatch):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    first = base.train(
        tmp_path / "first",
        prompt if rows == VOCABULARY else None,
        model=with_other_embedding(base, rows, 1),
        save={"save_embedding_layers": True},
    ).folder
    second = base.train(
        tmp_path / "second",
        model=with_other_embedding(base, rows, 2),
        modules_to_save=["embed_tokens"],
        save={"save_embedding_layers": False},
    ).folder
    suite = write_suite(tmp_path, text_task())
    after = fleet_of([first, second], suite=suite).adapters[1].details
    monkeypatch.setenv("ADAPTERCTL_HOME", str(tmp_path / "another"))
    alone = fleet_of([second], suite=suite).adapters[0].details
    assert [task.candidate for task in after.tasks] == scores_of(alone)
