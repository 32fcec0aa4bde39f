"""What the trainer's files beside an adapter say of its base's quantisation."""

import pytest

import adapterctl

AXOLOTL = "base_model: org/base\nadapter: qlora\n"
FACTORY = "model_name_or_path: org/base\nstage: sft\ndo_train: true\nfinetuning_type: lora\n"
FOUR_BITS = FACTORY + "quantization_bit: 4  # choices: [8, 4]\n"


@pytest.mark.parametrize("end", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_a_record_is_found_as_editors_save_it(encoding, end, adapter):
    text = f"base_model: x{end}# Café{end}adapter: lora{end}load_in_8bit: true{end}"
    (adapter / "run.yml").write_bytes(text.encode(encoding))
    (adapter / "._run.yml").write_bytes(b"\0\5\26\7")
    assert adapterctl.inspect(adapter).trained_on == "int8"


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (FOUR_BITS, "NF4 (block 64, double)"),
        (FOUR_BITS + "quantization_method: bitsandbytes", "NF4 (block 64, double)"),
        (FOUR_BITS + "quantization_type: fp4\ndouble_quantization: no", "FP4 (block 64, single)"),
        (FACTORY + "quantization_bit: 8\nquantization_method: bnb", "int8"),
        (FACTORY + "quantization_bit: null", "none"),
        (FACTORY, "none"),
        ("finetuning_type: lora\nquantization_bit: 4\ninfer_backend: huggingface", None),
    ],
)
def test_llama_factory(text, wanted, adapter):
    (adapter / "training_args.yaml").write_text(text)
    assert adapterctl.inspect(adapter).trained_on == wanted


def test_configs_that_agree_or_say_nothing(adapter, out):
    texts = {"a": "finetuning_type: lora\nexport_dir: merged", "b": FOUR_BITS, "c": AXOLOTL}
    for name, text in texts.items():
        (adapter / f"{name}.yaml").write_text(text)
    assert adapterctl.merge(adapter, out, dry_run=True).trained_on == "NF4 (block 64, double)"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.yml": FACTORY.encode(), "b.yml": AXOLOTL.encode()}, "a.yml says none, b.yml says NF4"),
        ({"a.yml": f"{FOUR_BITS}quantization_method: hqq".encode()}, "a.yml says 4-bit hqq"),
        ({"a.yml": AXOLOTL.encode("utf-16")}, "a.yml .* is not UTF-8"),
    ],
)
def test_records_that_cannot_be_followed_stop_a_merge_until_it_is_told(files, cause, adapter, out):
    for name, data in files.items():
        (adapter / name).write_bytes(data)
    with pytest.raises(adapterctl.InputError, match=cause) as refusal:
        adapterctl.merge(adapter, out)
    inspection = adapterctl.inspect(adapter)
    assert (inspection.trained_on, inspection.problems) == (None, list(refusal.value.problems))
    assert adapterctl.merge(adapter, out, dry_run=True, trained_on="none").trained_on is None
    assert adapterctl.merge(adapter, out, trained_on="nf4").trained_on == "NF4 (block 64, double)"


def test_nothing_is_derived_from_records_that_disagree(adapter, out):
    (adapter / "a.yml").write_text(FACTORY)
    (adapter / "b.yml").write_text(AXOLOTL)
    with pytest.raises(adapterctl.InputError, match="disagree"):
        adapterctl.resize(adapter, out, rank=1)
