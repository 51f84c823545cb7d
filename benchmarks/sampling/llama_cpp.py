"""llama.cpp's batched benchmark, at 16-bit weights, as near to a batch's shape as it can be set.

It feeds random tokens, chooses none, and runs every answer to the limit. All answers share one prompt, here of the
batch's mean length, whose time is counted once for each group.
Give it a build for this CPU: one without AVX2, as conda-forge has, is many times slower.
"""

import json
import subprocess
from pathlib import Path

from benchmarks.measuring import THREADS

PROGRAM = "llama-batched-bench"


def write_gguf(model: str, dtype: str, file: Path) -> None:
    """With no tokenizer, which the benchmark does not use."""
    import gguf
    from transformers import AutoModelForCausalLM

    source = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    config, writer = source.config, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in source.named_parameters():
        weight = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, where transformers rotates halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType[dtype.upper() if weight.ndim > 1 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_per_second(program: str, file: Path, flags: dict, prompts: list, group_size: int, new_tokens: int) -> float:
    answers, prompt_tokens = len(prompts) * group_size, round(sum(map(len, prompts)) / len(prompts))
    context = (1 if flags["unified_cache"] else answers) * prompt_tokens + answers * new_tokens
    command = [program, "-m", file, "-t", THREADS, "-c", context, "--output-format", "jsonl"]
    # The prompt's own pass gives each answer's first token.
    command += ["-pps", "-npp", prompt_tokens, "-ntg", new_tokens - 1, "-npl", answers]
    command += [
        "-fa",
        flags["flash_attention"],
        "-ub",
        flags["ubatch"],
        "-kvu" if flags["unified_cache"] else "-no-kvu",
    ]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not results:
        raise SystemExit(f"{PROGRAM} failed:\n{done.stderr[-4000:]}")
    return answers * new_tokens / (len(prompts) * results[0]["t_pp"] + results[0]["t_tg"])
