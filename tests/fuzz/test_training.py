import json

import adapterctl
from adapterctl.data import examples
from tests.support.fuzzing import damaged_json, fuzz, survives

CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 8, "intermediate_size": 16}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4, "vocab_size": 32}
CALL = {"function": {"name": "find", "arguments": json.dumps({"order": 1})}}
TURNS = [
    {"role": "user", "content": "Where is it?"},
    {"role": "assistant", "tool_calls": [CALL], "weight": 0},
    {"role": "assistant", "content": "Here."},
]
ROWS = [
    {"messages": TURNS, "tools": [{"name": "find"}]},
    {"prompt": TURNS[:1], "completion": TURNS[2:]},
    {"prompt": "A", "completion": " b"},
    {"text": "C"},
]


@fuzz(text=damaged_json(CONFIG))
def test_a_damaged_config_is_planned_or_refused(text, tmp_path):
    (path := tmp_path / "config.json").write_bytes(text)
    survives(adapterctl.plan_train, path, gpu_memory=24, naming=path.name)
    survives(adapterctl.plan_serve, path, adapters=4, gpu_memory=24, naming=path.name)


@fuzz(text=damaged_json(ROWS))
def test_damaged_rows_are_read_or_refused(text, tmp_path):
    (path := tmp_path / "rows.json").write_bytes(text)
    survives(lambda: examples.digest(examples.read_examples(path, chat=True)), naming=path.name)
