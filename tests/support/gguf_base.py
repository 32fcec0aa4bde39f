"""Write a base for llama.cpp, as its own converter would. That converter is not packaged."""

import gguf
import torch

from tests.support.files import read_json, tensors_of

_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def _interleaved(weight, heads):
    first, second = weight.unflatten(0, (heads, -1)).chunk(2, dim=1)
    return torch.stack([first, second], dim=2).flatten(0, 2)


def write_base(folder, path):
    """In float32, with tokens that are only their numbers."""
    config = read_json(folder / "config.json")
    name = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    width = config.get("head_dim") or config["hidden_size"] // heads
    rope = config.get("rope_parameters") or config
    writer = gguf.GGUFWriter(path, name)
    writer.add_block_count(layers := config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if name in ("gemma2", "gemma3"):
        writer.add_sliding_window(config["sliding_window"])
    if name == "gemma2":
        writer.add_attn_logit_softcapping(config["attn_logit_softcapping"])
        writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"[{number}]" for number in range(config["vocab_size"])])
    writer.add_token_types([gguf.TokenType.USER_DEFINED] * config["vocab_size"])
    names = gguf.get_tensor_name_map(
        next(kind for kind, known in gguf.MODEL_ARCH_NAMES.items() if known == name), layers
    )
    for key, tensor in tensors_of(folder).items():
        tensor = tensor.float() + (name.startswith("gemma") and key.endswith("norm.weight"))
        if name == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _interleaved(tensor, heads if "q_proj" in key else kv_heads)
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
