import peft
import pytest
import torch

import adapterctl
from adapterctl import nn
from tests.support.language import save_tokenizer

PROMPTS = ["a", "the cat sat on a mat"]


def alone(base, folder, prompt, chat, **encoding):
    """PEFT's greedy text, with no padding and no cache."""
    model, tokenizer = base.load(), base.tokenizer
    model = peft.PeftModel.from_pretrained(model, folder) if folder else model
    ids = tokenizer.encode(f"user: {prompt}</s>assistant:\n" if chat else prompt, **encoding)
    new = []
    while len(new) < 6 and tokenizer.eos_token_id not in new:
        tokens = torch.tensor([ids + new])
        with torch.no_grad():
            logits = model(tokens, attention_mask=torch.ones_like(tokens)).logits
        new.append(int(logits[0, -1].argmax()))
    return tokenizer.decode(new, skip_special_tokens=True)


def test_mixed_ranks_methods_and_bases_each_answer_as_they_do_alone(talking, tmp_path, monkeypatch):
    llama, gpt2 = talking("llama", tie_word_embeddings=False), talking("gpt2")
    virtual = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
    bare = {"save": {"save_embedding_layers": False}}
    recipes = [
        (llama, {"r": 2}),
        (llama, {"use_dora": True}),
        (llama, {"r": 8, "use_rslora": True, "target_modules": ["k_proj", "lm_head"]} | bare),
        (llama, {"config": peft.PrefixTuningConfig(**virtual)}),
        (llama, {"config": peft.PromptTuningConfig(**virtual)}),
        (llama, {"rank_pattern": {"q_proj": 1}, "alpha_pattern": {"o_proj": 20}}),
        (gpt2, {}),
    ]
    bases = {
        str(base.train(tmp_path / str(n), size=0.3, seed=n, **options).folder): base
        for n, (base, options) in enumerate(recipes)
    }
    batches, select = set(), nn.MultiLoRALinear.select
    monkeypatch.setattr(
        nn.MultiLoRALinear,
        "select",
        lambda s, ids: batches.add(tuple(sorted(ids))) or select(s, ids),
    )
    answers = adapterctl.run(list(bases), PROMPTS, max_new_tokens=6).answers
    assert batches == {(-1, -1, 0, 0, 1, 1, 2, 2), (-1, -1, 0, 0)}
    assert len(answers) == 2 * (len(bases) + 2)
    assert len({answer.text for answer in answers}) > len(bases)
    plain = adapterctl.run(list(bases)[2:4], PROMPTS, chat=False, max_new_tokens=6).answers
    for answer, chat in [*((a, True) for a in answers), *((a, False) for a in plain)]:
        base = bases.get(answer.model) or (llama if answer.model == str(llama.folder) else gpt2)
        assert answer.text == alone(base, answer.base and answer.model, answer.prompt, chat)


def test_an_adapter_with_its_own_template_is_asked_in_that_with_no_token_added(base, tmp_path):
    folder = base.train(tmp_path / "adapter", size=0.3).folder
    save_tokenizer(folder, chat="{{ messages[0].content }}")
    answer = adapterctl.run(folder, PROMPTS[0], max_new_tokens=6).answers[1]
    assert answer.text == alone(base, folder, PROMPTS[0], chat=False, add_special_tokens=False)
    assert answer.text != alone(base, folder, PROMPTS[0], chat=False)


def test_a_merged_folder_is_asked_as_its_adapter_is(train, out, tmp_path):
    train(steps=1)
    adapterctl.merge(out, merged := tmp_path / "merged")
    for model in (out, merged):
        answers = adapterctl.run(model, "a", max_new_tokens=1).answers
        assert [answer.chat for answer in answers] == [False] * 2


def test_a_prompt_that_does_not_fit_is_refused(base, tmp_path):
    with pytest.raises(adapterctl.InputError, match="Prompt 1 needs"):
        adapterctl.run(base.train(tmp_path / "adapter").folder, "q" * 70)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [('"gelu"', '"swish"', "non_linearity is swish"), ("", "", "does not fit")],
)
def test_a_bottleneck_of_another_form_or_shape_is_refused(old, new, fault, train, talking, out):
    train(method="bottleneck", steps=1)
    (config := out / "adapter_config.json").write_text(config.read_text().replace(old, new))
    with pytest.raises(adapterctl.InputError, match=fault):
        adapterctl.run(out, "a", base=talking("gpt2").folder, max_new_tokens=1)
