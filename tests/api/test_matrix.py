"""Every variant on every architecture, against the adapter attached by PEFT."""

import peft
import pytest

from tests.support.zoo import FAMILIES, VOCABULARY


@pytest.fixture(autouse=True)
def _less_overhead(monkeypatch):
    """Neither bears on a weight: PEFT's blank model card, and threads that load tiny tensors."""
    monkeypatch.setattr(peft.PeftModel, "create_or_update_model_card", lambda *_: None)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")


def lora(**settings):
    return lambda base, folder: base.train(folder, **settings)


def with_targets(*parts, **settings):
    def train(base, folder):
        extra = [getattr(base.family, part) for part in parts]
        return base.train(folder, target_modules=base.family.targets + extra, **settings)

    return train


def saving(*parts, **settings):
    def train(base, folder):
        names = [getattr(base.family, part) for part in parts]
        return base.train(folder, modules_to_save=names, **settings)

    return train


def patterns(base, folder):
    first, second = base.family.targets[:2]
    return base.train(
        folder, use_rslora=True, rank_pattern={first: 2}, alpha_pattern={f"0.*{second}": 13}
    )


def resized(change):
    def train(base, folder):
        model = base.load()
        model.resize_token_embeddings(VOCABULARY + change, mean_resizing=False)
        return base.train(folder, model=model, save={"save_embedding_layers": True})

    return train


def method(kind, **settings):
    def train(base, folder):
        family = base.family
        config = kind(target_modules=family.targets, task_type=family.task, **settings)
        return base.train(folder, config)

    return train


def ia3(base, folder):
    return method(peft.IA3Config, feedforward_modules=base.family.targets[2:3])(base, folder)


EVERYWHERE = {
    "lora": lora(),
    "patterns": patterns,
    "dora": lora(use_dora=True),
    "bias-all": lora(bias="all"),
    "head": with_targets("head"),
    "saved-head-and-norm": saving("head", "norm"),
    "pissa": lora(init_lora_weights="pissa"),
    "olora": lora(init_lora_weights="olora"),
    "ia3": ia3,
    "adalora": method(peft.AdaLoraConfig, init_r=4, target_r=2, total_step=10, lora_alpha=40),
}
WITH_TOKENS = {
    "embedding": with_targets("embedding"),
    "dora-embedding": with_targets("embedding", use_dora=True),
    "saved-embedding": saving("embedding"),
    "tokens": lora(trainable_token_indices=[11, 5]),
    "grown": resized(+6),
    "shrunk": resized(-4),
}
THROUGH_PEFT = {
    "loha": method(peft.LoHaConfig, r=2, alpha=40),
    "lokr": method(peft.LoKrConfig, r=2, alpha=10),
    "oft": method(peft.OFTConfig, oft_block_size=4),
    "vera": method(peft.VeraConfig, r=8, d_initial=1.0),
}

# PEFT itself can't train these.
UNTRAINABLE = {
    *((name, "gpt2") for name in ("loha", "lokr", "oft")),  # No Conv1D support.
    *(("shrunk", name) for name in ("llava", "qwen2_vl")),  # It would drop the image token.
}
CASES = [
    (variant, family)
    for family in FAMILIES
    for variant in (
        *EVERYWHERE,
        *THROUGH_PEFT,
        *(WITH_TOKENS if FAMILIES[family].embedding else ()),
    )
    if (variant, family) not in UNTRAINABLE
]


@pytest.mark.parametrize(("variant", "family"), CASES)
def test_merge_matches_the_attached_adapter(variant, family, tiny, tmp_path, out):
    base = tiny(family)
    train = (EVERYWHERE | WITH_TOKENS | THROUGH_PEFT)[variant]
    base.assert_merges(train(base, tmp_path / "adapter"), out)


OTHER_METHODS = {
    "boft": method(peft.BOFTConfig, boft_block_size=4),
    "c3a": method(peft.C3AConfig, block_size=4),
    "delora": method(peft.DeloraConfig, r=4),
    "fourierft": method(peft.FourierFTConfig, n_frequency=20, scaling=300.0),
    "gralora": method(peft.GraloraConfig, r=4),
    "hira": method(peft.HiraConfig, r=4),
    "hra": method(peft.HRAConfig, r=4),
    "miss": method(peft.MissConfig, r=4),
    "randlora": method(peft.RandLoraConfig, r=4),
    "road": method(peft.RoadConfig, group_size=4),
    "vblora": method(peft.VBLoRAConfig, r=4, num_vectors=8, vector_length=8),
    "waveft": method(peft.WaveFTConfig, n_frequency=20),
    "lora-bias": lora(lora_bias=True, target_modules=["q_proj", "v_proj"]),
    "bias-lora-only": lora(bias="lora_only"),
    **{start: lora(init_lora_weights=start) for start in ("gaussian", "orthogonal", "mica", False)},
}


@pytest.mark.parametrize("variant", OTHER_METHODS)
def test_other_methods_match_on_layers_with_and_without_biases(variant, tiny, tmp_path, out):
    base = tiny("qwen2")
    base.assert_merges(OTHER_METHODS[variant](base, tmp_path / "adapter"), out)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("wav2vec2", ["conv_layers.1.conv"]),
        ("vit", ["projection"]),
        ("qwen2_vl", ["patch_embed.proj"]),
    ],
)
def test_convolutions_of_each_dimension(family, targets, dora, tiny, tmp_path, out):
    base = tiny(family)
    base.assert_merges(base.train(tmp_path / "adapter", target_modules=targets, use_dora=dora), out)
