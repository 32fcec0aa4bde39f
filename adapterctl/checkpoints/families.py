"""What transformers would say of the commonest families, so that a first merge need not ask.

Importing it takes longer than merging a small model. A test holds every class here to its answer.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

Outputs = Literal["vocabulary", "labels", "width", "span"]  # A span is a start and an end.

UNUSED = re.compile(
    r"position_ids$|inv_freq$|\.(attn|attention)\.(masked_)?bias$|^pooler\."
    r"|EncDecAttention\.relative_attention_bias"
)
"""What old checkpoints store in the body, and no class loads unless its `Head` lists it."""


@dataclass(frozen=True, slots=True)
class Head:
    """A model class: the family's body, and some linear layers as wide as its embedding."""

    architecture: str
    task: str  # PEFT's task_type.
    layers: dict[str, Outputs]
    biased: bool = True

    @property
    def is_bare(self) -> bool:
        return self.task == "FEATURE_EXTRACTION"

    @property
    def generates(self) -> bool:
        return "vocabulary" in self.layers.values()


@dataclass(frozen=True, slots=True)
class Family:
    body: str  # What a class with a head puts before the names below.
    embedding: str  # The parameter whose last dimension is the model's width.
    heads: tuple[Head, ...]
    tied: bool = False  # tie_word_embeddings, where the config does not say.
    tables: tuple[str, ...] = ()  # The last names of its other embeddings.
    transposed: bool = False  # Its blocks' layers are Conv1D.
    aliases: tuple[str, ...] = ()  # Of the embedding. With these, no setting unties anything.
    unquantised: tuple[str, ...] = ()  # The last names of layers that are kept in float32.
    renames: dict[str, str] = field(default_factory=dict)  # From stored to loaded, in this order.

    def renamed(self, name: str) -> str:
        for old, new in (*self.renames.items(), *_OLD_NORMS.items()):
            name = name.replace(old, new)
        return name


_OLD_NORMS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def _decoder(name: str, language: str = "", biased: bool = False) -> tuple[Head, ...]:
    return (
        Head(language or f"{name}ForCausalLM", "CAUSAL_LM", {"lm_head": "vocabulary"}, biased),
        Head(f"{name}ForSequenceClassification", "SEQ_CLS", {"score": "labels"}, False),
    )


def _like_llama(name: str, tied: bool = False, language: str = "", biased: bool = False) -> Family:
    return Family("model.", "embed_tokens.weight", _decoder(name, language, biased), tied)


def _like_bert(name: str, body: str, classifier: dict[str, Outputs], pooled: bool = True) -> Family:
    heads = (
        Head(f"{name}Model", "FEATURE_EXTRACTION", {"pooler.dense": "width"} if pooled else {}),
        Head(f"{name}ForSequenceClassification", "SEQ_CLS", classifier),
        Head(f"{name}ForTokenClassification", "TOKEN_CLS", {"classifier": "labels"}),
        Head(f"{name}ForQuestionAnswering", "QUESTION_ANS", {"qa_outputs": "span"}),
    )
    tables = ("position_embeddings", "token_type_embeddings")
    return Family(body, "embeddings.word_embeddings.weight", heads, tables=tables)


_ROBERTA: dict[str, Outputs] = {"classifier.dense": "width", "classifier.out_proj": "labels"}

FAMILIES = {
    "gemma": _like_llama("Gemma", tied=True),
    "gemma2": _like_llama("Gemma2", tied=True),
    "gemma3_text": _like_llama("Gemma3Text", tied=True, language="Gemma3ForCausalLM"),
    "granite": Family("model.", "embed_tokens.weight", _decoder("Granite")[:1]),
    "llama": _like_llama("Llama"),
    "mistral": _like_llama("Mistral"),
    "olmo2": _like_llama("Olmo2"),
    "phi": _like_llama("Phi", biased=True),
    "phi3": _like_llama("Phi3"),
    "qwen2": _like_llama("Qwen2"),
    "qwen3": _like_llama("Qwen3"),
    "smollm3": _like_llama("SmolLM3", tied=True),
    "bloom": Family("transformer.", "word_embeddings.weight", _decoder("Bloom"), tied=True),
    "gpt2": Family(
        "transformer.",
        "wte.weight",
        _decoder("GPT2", "GPT2LMHeadModel"),
        tied=True,
        tables=("wpe",),
        transposed=True,
    ),
    "gpt_neo": Family("transformer.", "wte.weight", _decoder("GPTNeo"), tied=True, tables=("wpe",)),
    "gpt_neox": Family(
        "gpt_neox.", "embed_in.weight", _decoder("GPTNeoX"), renames={"embed_out.": "lm_head."}
    ),
    "opt": Family(
        "model.",
        "decoder.embed_tokens.weight",
        _decoder("OPT"),
        tied=True,
        tables=("embed_positions",),
    ),
    "bert": _like_bert("Bert", "bert.", {"bert.pooler.dense": "width", "classifier": "labels"}),
    "distilbert": _like_bert(
        "DistilBert", "distilbert.", {"pre_classifier": "width", "classifier": "labels"}, False
    ),
    "roberta": _like_bert("Roberta", "roberta.", _ROBERTA),
    "xlm-roberta": _like_bert("XLMRoberta", "roberta.", _ROBERTA),
    "t5": Family(
        "",
        "shared.weight",
        (Head("T5ForConditionalGeneration", "SEQ_2_SEQ_LM", {"lm_head": "vocabulary"}, False),),
        tables=("relative_attention_bias", "embed_tokens"),
        aliases=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
        unquantised=("wo",),
    ),
    "whisper": Family(
        "model.",
        "decoder.embed_tokens.weight",
        (
            Head(
                "WhisperForConditionalGeneration", "SEQ_2_SEQ_LM", {"proj_out": "vocabulary"}, False
            ),
        ),
        tied=True,
        tables=("embed_positions",),
    ),
    "vit": Family(
        "vit.",
        "embeddings.cls_token",
        (Head("ViTForImageClassification", "SEQ_CLS", {"classifier": "labels"}),),
        renames={
            "encoder.layer.": "layers.",
            "attention.query": "q_proj",
            "attention.key": "k_proj",
            "attention.value": "v_proj",
            "attention.output.dense": "attention.o_proj",
            "intermediate.dense": "mlp.fc1",
            "output.dense": "mlp.fc2",
        },
    ),
}
"""By the config's model_type."""
