"""Write the f32 file that llama.cpp reads, from the folder of a Llama-style model or of GPT-2."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file


def write(folder: Path, file: Path) -> None:
    """The file has no tokenizer, since both sides are given the same tokens."""
    config = json.loads((folder / "config.json").read_text())
    is_llama = config["model_type"] == "llama"
    writer = gguf.GGUFWriter(file, config["model_type"])
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    if is_llama:
        layers, width = config["num_hidden_layers"], config["hidden_size"]
        heads, hidden = config["num_attention_heads"], config["intermediate_size"]
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if rope.get("rope_type", "default") != "default" or config.get("head_dim") not in (
            None,
            width // heads,
        ):
            sys.exit("only plain rotary positions and heads can be written for llama.cpp")
        writer.add_rope_freq_base(rope.get("rope_theta") or config["rope_theta"])
    else:
        layers, width = config["n_layer"], config["n_embd"]
        heads, hidden = config["n_head"], 4 * width
        writer.add_context_length(config["n_positions"])
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)

    family = gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.GPT2
    names = gguf.get_tensor_name_map(family, layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(".attn.bias"):
            # GPT-2's causal mask.
            continue
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp turns neighbouring values, and not the two halves of a head.
            tensor = tensor.reshape(-1, 2, width // heads // 2, width).transpose(1, 2)
            tensor = tensor.reshape(-1, width)
        elif ".c_" in name and tensor.dim() == 2:
            tensor = tensor.T
        stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(stored, tensor.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
