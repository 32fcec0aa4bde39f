import json
import random
from contextlib import ExitStack
from pathlib import Path
from typing import get_type_hints

import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from torch.nn.functional import kl_div

import adapterctl
from adapterctl.api.subjects import SubjectFinder
from adapterctl.cli.group import verbs
from adapterctl.evaluation.opening import reference_to
from adapterctl.evaluation.suites import load_suite
from adapterctl.parallel import Workers
from adapterctl.runtime.hosting import Host
from adapterctl.runtime.loading import inference
from adapterctl.runtime.scoring import Scorer
from adapterctl.training import loop, resuming, session
from adapterctl.training.settings import Settings, TrainingOptions
from tests.support.files import tensors_of
from tests.support.language import phrase, plain_total, text_task, write_rows, write_suite
from tests.support.zoo import IDS, distance

METHODS = ["lora", "qlora", "dora", "bottleneck", "prompt", "prefix"]


@pytest.fixture
def last_logprobs(monkeypatch):
    """What the trainer's own model made of `IDS`, when it had finished."""
    seen, fit = [], loop.fit

    def watched(learner, *arguments):
        result = fit(learner, *arguments)
        (batch,) = learner.batches(IDS.tolist())
        seen.append(learner.logprobs(batch, batch.places[0]).detach())
        return result

    monkeypatch.setattr(loop, "fit", watched)
    return seen


def flat(result):
    return torch.cat([t.ravel() for _, t in sorted(tensors_of(Path(result.output)).items())])


def general_rows(path):
    generator = random.Random(1)
    return write_rows(path, [{"text": phrase(generator, 9)} for _ in range(6)])


@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", method) for method in METHODS if method != "bottleneck"]
    + [("gpt2", method) for method in ("lora", "qlora", "prompt", "prefix")]
    + [("gemma3", "prompt"), ("gemma3", "prefix"), ("qwen3_moe", "lora"), ("gpt_oss", "prefix")],
)
def test_peft_loads_it_and_gives_the_same_logits(family, method, talking, train, last_logprobs):
    base = talking(family, **{"sliding_window": 20} if family in ("gemma3", "gpt_oss") else {})
    result = train(base=base.folder, method=method, steps=2, gradient_checkpointing=True)
    options = {}
    if method == "qlora":
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
    model = base.load(**options)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    bare = base.logits(model)[0].log_softmax(-1)
    attached = peft.PeftModel.from_pretrained(model, result.output)
    theirs = attached(IDS, attention_mask=torch.ones_like(IDS)).logits[0, -IDS.shape[1] :]
    assert (last_logprobs[0] - theirs.log_softmax(-1)).abs().max() < 1e-4
    assert (last_logprobs[0] - bare).abs().max() > 1e-2


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_and_is_registered_gated_and_run(
    method, train, base, pairs, tmp_path, last_logprobs
):
    result = train(method=method, steps=8, log_every=4, register="toy")
    assert result.log[-1].loss < result.log[0].loss
    assert result.kl > 0
    version = adapterctl.Registry().show("toy")
    assert (version.reference, version.digest) == (result.version, result.digest)
    assert version.parameters == result.parameters
    assert version.trained_on == ("nf4" if method == "qlora" else "none")
    assert version.tags["train.data"] == result.settings["data"]
    assert version.tags["train.learning_rate"] == "0.01"
    assert adapterctl.verify(result.output).passed

    text = base.tokenizer.decode(IDS[0])
    suite = write_suite(tmp_path, text_task(max_drop=50), rows=[{"text": text}] * 9)
    assert adapterctl.gate("toy", suite=suite).verdict == "pass"
    answers = adapterctl.run("toy", pairs[0]["prompt"], max_new_tokens=4).answers
    assert [(a.model, a.chat) for a in answers[1:]] == [("toy:1", False)]
    found = hosted("toy")(input_ids=IDS, attention_mask=torch.ones_like(IDS)).logits
    assert (found[0, -IDS.shape[1] :].log_softmax(-1) - last_logprobs[0]).abs().max() < 1e-4


def hosted(reference):
    """The model that the gate and `run` use."""
    with Workers() as workers, inference():
        subject = SubjectFinder(workers, ExitStack()).open(reference)
        return Host("cpu").open(reference_to(subject, False), subject.files)[0].runner


def test_the_loss_is_on_the_answer_and_its_end_token(train, base, pairs):
    result, encode = train(steps=1, batch_size=len(pairs)), base.tokenizer.encode
    model, nats, tokens = base.load(), 0, 0
    for row in pairs:
        answer = encode(row["completion"] + "</s>", add_special_tokens=False)
        nats -= plain_total(model, encode(row["prompt"]), answer)
        tokens += len(answer)
    assert (result.loss, result.log[0].tokens) == (pytest.approx(nats / tokens, 1e-5), tokens)


@pytest.mark.parametrize("method", ["lora", "prefix"])
def test_accumulating_and_checkpointing_do_not_change_the_result(method, train):
    whole = train("whole", method=method, batch_size=6, kl_weight=0.5)
    options = {"batch_size": 2, "gradient_accumulation": 3, "gradient_checkpointing": True}
    parts = train("parts", method=method, kl_weight=0.5, **options)
    assert distance(flat(parts), flat(whole)) < 1e-4


@pytest.mark.parametrize("kl_weight", [0, 2])
def test_packed_rows_train_as_they_do_in_peft(kl_weight, train, base, pairs):
    start = train("start", steps=1, learning_rate=1e-30, batch_size=len(pairs))
    result = train(steps=3, batch_size=len(pairs), kl_weight=kl_weight)
    model = peft.PeftModel.from_pretrained(base.load(), start.output, is_trainable=True)
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimiser, encode = torch.optim.AdamW(parameters, weight_decay=0), base.tokenizer.encode
    ids = [torch.tensor(encode(f"{row['prompt']}{row['completion']}</s>")) for row in pairs]
    ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    for row, pair in zip(labels, pairs, strict=True):
        row[: len(encode(pair["prompt"]))] = -100
    scored = labels[:, 1:] != -100
    bare = base.load().requires_grad_(False)(ids).logits[:, :-1][scored].softmax(-1)
    for share in (1, 2 / 3, 1 / 3):
        optimiser.param_groups[0]["lr"] = 1e-2 * share
        output = model(ids, labels=labels)
        kl = kl_div(output.logits[:, :-1][scored].log_softmax(-1), bare, reduction="batchmean")
        (output.loss + kl_weight * kl).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimiser.step()
        optimiser.zero_grad()
    state = peft.get_peft_model_state_dict(model)
    assert distance(flat(result), torch.cat([t.ravel() for _, t in sorted(state.items())])) < 1e-4


def stop_at(step):
    def progress(done, total):
        if done == step:
            raise KeyboardInterrupt

    return progress


def test_a_models_error_is_explained_and_a_callbacks_is_left_alone(train, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        train(steps=1, on_entry=lambda entry: 1 / 0)
    monkeypatch.setattr(loop, "take_step", lambda *_: 1 / 0)
    with pytest.raises(adapterctl.InputError, match="could not train"):
        train()


@pytest.mark.parametrize("options", [{"dropout": 0.2}, {"method": "prefix"}])
def test_a_resumed_run_equals_an_unbroken_one(options, train, tmp_path):
    options = options | {"steps": 7, "replay": general_rows(tmp_path / "r.jsonl"), "log_every": 3}
    unbroken = train("unbroken", **options)
    with pytest.raises(KeyboardInterrupt):
        train(save_every=2, progress=stop_at(5), **options)
    assert not (tmp_path / "out").exists()
    resumed = train(gradient_checkpointing=True, **options)
    assert (resumed.resumed_from, resumed.digest, resumed.log) == (4, unbroken.digest, unbroken.log)
    assert not list(tmp_path.glob(".*"))
    assert train("other", seed=1, **options).digest != unbroken.digest


def test_it_does_not_resume_with_other_data_settings_or_base(train, talking, pairs, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(save_every=1, progress=stop_at(2))
    for change, named in [
        ({"learning_rate": 0.02}, "--learning-rate was 0.01, and is now 0.02"),
        ({"data": write_rows(tmp_path / "less.jsonl", pairs[1:])}, "--data"),
        ({"base": talking("gpt2").folder}, "base's digest"),
    ]:
        with pytest.raises(adapterctl.InputError, match=named):
            train(**change)
    (tmp_path / ".out.adapterctl-resume").write_bytes(b"PK")
    with pytest.raises(adapterctl.InputError, match="damaged"):
        train()
    assert train(restart=True).resumed_from == 0


@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_the_paged_optimisers_state_is_saved_and_restored(tmp_path):
    def steps(optimiser, number):
        for _ in range(number):
            (parameter := optimiser.param_groups[0]["params"][0]).square().sum().backward()
            optimiser.step()
            optimiser.zero_grad()
        return parameter

    first, second = (loop.optimiser_for([torch.ones(8, requires_grad=True)], True) for _ in "12")
    steps(first, 2)
    (saved := resuming.SavedRun(tmp_path / "state", {})).write(first)
    resuming.restore(second, saved.read())
    assert torch.equal(steps(first, 2), steps(second, 2))


def test_replay_takes_its_share_and_is_learned_from(train, base, tmp_path):
    text = "One cat sat on a mat and then it ran to a tree. " * 3
    replay = write_rows(tmp_path / "replay.jsonl", [{"text": text}])
    options = {"steps": None, "epochs": 3, "batch_size": 3}
    narrow = train("narrow", **options)
    cured = train("cured", replay=replay, replay_ratio=0.25, **options)
    assert (cured.rows, cured.replayed, cured.steps) == (36, 12, 16)
    assert "Split 1 long text" in cured.notes[0]
    tokens = base.tokenizer.encode(text)[1:40]
    models = (hosted(narrow.output), base.load(), hosted(cured.output))
    without, before, after = (plain_total(model, [1], tokens) for model in models)
    assert after > max(without, before) + 5


def test_a_run_that_would_replay_nothing_is_refused(train, data):
    with pytest.raises(adapterctl.InputError, match="too short to replay"):
        train(replay=data, steps=1)


def test_every_setting_is_a_typed_keyword():
    assert get_type_hints(TrainingOptions) == get_type_hints(Settings)


def test_the_logged_kl_is_from_the_base_on_general_text(train, base):
    result, scorer = train(), Scorer(base.tokenizer, [], 64)
    attached = peft.PeftModel.from_pretrained(base.load(), result.output)
    with torch.no_grad():
        wanted = scorer.score(base.load()).divergence(scorer.score(attached))
    assert result.kl == pytest.approx(wanted, rel=1e-3)


def test_the_gates_items_are_never_replayed(train, tmp_path):
    tasks = load_suite("general").tasks
    question = next(t for t in tasks if t.settings.kind == "choice").items[3].row.text("question")
    passage = next(t for t in tasks if t.settings.kind == "text").items[0].text
    turns = [{"role": "user", "content": question.upper()}, {"role": "assistant", "content": "x"}]
    rows = [{"text": "Harmless."}, {"messages": turns}, {"text": f"Before.\n{passage} After."}]
    with pytest.raises(adapterctl.InputError, match="own items") as caught:
        train(replay=write_rows(tmp_path / "replay.jsonl", rows))
    assert [problem.split(", ")[1] for problem in caught.value.problems] == ["line 2", "line 3"]

    own = write_suite(tmp_path / "own", text_task(), rows=[{"text": "a cat sat on the mat"}])
    replay = write_rows(tmp_path / "replay.jsonl", [{"text": "Then a cat sat on the mat."}])
    adapterctl.Registry().protect("toy@prod", suite=own)
    for options in ({"suite": own}, {"register": "toy"}):
        with pytest.raises(adapterctl.InputError, match="item 1 of prose in own"):
            train(replay=replay, **options)
    assert "flatter" in train(data=replay, suite=own, steps=1).notes[0]


@pytest.mark.parametrize("method", ["qlora", "dora", "bottleneck", "prompt", "prefix"])
def test_it_trains_in_bfloat16_much_as_in_float32(method, train):
    low = train("low", method=method, dtype="bfloat16", steps=2)
    assert low.loss == pytest.approx(train(method=method, steps=2).loss, rel=0.02)


def test_a_base_that_is_stored_in_4_bits_is_recorded_as_that(train, tmp_path):
    adapterctl.merge(train("first").output, packed := tmp_path / "packed", requantize=True)
    result = train(base=packed, register="toy")
    assert result.trained_on.kind == adapterctl.Registry().show("toy").trained_on == "nf4"


def test_a_run_that_diverges_writes_nothing(train, tmp_path):
    with pytest.raises(adapterctl.InputError, match="diverged"):
        train(learning_rate=1e30, save_every=1)
    assert [path.name for path in tmp_path.iterdir()] == ["data.jsonl"]


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"method": "prefix", "rank": 4}, "--rank goes with"),
        ({"replay_ratio": 0.2}, "goes with --replay"),
        ({"replay": "x", "replay_ratio": 20}, "such as 0.2"),
        ({"epochs": 2}, "not both"),
        ({"batch_size": 0}, "--batch-size must be"),
        ({"learning_rate": float("nan")}, "--learning-rate must be"),
        ({"register": "../x"}, "can't be a name"),
    ],
)
def test_wrong_usage_is_refused_before_any_work(options, fault, train, monkeypatch):
    monkeypatch.delattr(session, "Session")
    with pytest.raises(adapterctl.UsageError, match=fault):
        train(**options)


def test_the_commands(base, data, out):
    def call(*arguments):
        return CliRunner().invoke(verbs, list(map(str, arguments)))

    command = ("train", base.folder, "--data", data, "-o", out, "--targets", "q_proj, v_proj")
    first = call(*command, "--chat")
    assert "general KL" in first.stdout
    assert first.stderr.startswith("step 2: loss")
    assert "--force" in call(*command).stderr
    found = json.loads(call(*command, "--force", "--json").stdout)
    assert (found["rows"], found["settings"]["targets"]) == (12, ["q_proj", "v_proj"])
    same = adapterctl.train(base.folder, data, out, targets=["v_proj", "q_proj"], force=True)
    assert (same.digest, same.settings) == (found["digest"], found["settings"])
    assert "No linear layer matches 'q'" in call(*command, "--force", "--targets", "q").stderr
    assert str(out) in call("run", out, "--prompt", "a", "--max-new-tokens", 2).stdout
    assert "qlora" in call("plan", "train", base.folder, "--gpu-memory", 1).stdout
    serve = ("plan", "serve", base.folder, "--adapters", 9, "--gpu-memory")
    assert "9 of 9 adapters" in call(*serve, 1).stdout
    assert "does not fit" in call(*serve, "1MB").stdout
