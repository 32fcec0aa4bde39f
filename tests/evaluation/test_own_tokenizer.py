"""A base whose tokenizer has code of its own, and a vocabulary under a name of its own."""

import pytest
import transformers.dynamic_module_utils

import adapterctl
from tests.support.files import edit_json
from tests.support.language import talker, text_task, write_suite

CODE = """
import transformers

class Letters(transformers.PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "letters.tiktoken"}

    def __init__(self, vocab_file, **settings):
        with open(vocab_file) as file:
            self.ids = {word: number for number, word in enumerate(file.read().split())}
        super().__init__(**settings)

    vocab_size = property(lambda self: len(self.ids))
    get_vocab = lambda self: dict(self.ids)
    _tokenize = lambda self, text: list(text)
    _convert_token_to_id = lambda self, token: self.ids.get(token, 3)
    _convert_id_to_token = lambda self, number: list(self.ids)[number]
"""


def test_it_is_scored_with_that_vocabulary_and_pinned_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    base = talker(folder := tmp_path / "base")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenization_letters.py").write_text(CODE)
    (folder / "letters.tiktoken").write_text("<pad> <s> </s> ? a e t")
    own = {"AutoTokenizer": ["tokenization_letters.Letters", None]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Letters", auto_map=own)
    suite = write_suite(tmp_path, text_task())
    adapterctl.Registry().add(base.train(tmp_path / "adapter").folder, "support")

    def score():
        return (
            adapterctl.eval_run(base=folder, suite=suite, trust_remote_code=True).tasks[0].metrics
        )

    before = score()
    (folder / "letters.tiktoken").write_text("<pad> <s> </s> ? t a e")
    assert score() != before
    with pytest.raises(adapterctl.RefusedError, match=r"letters\.tiktoken differs"):
        adapterctl.inspect("support", base=folder)
