"""Write a Llama's weights for llama.c, or print the token numbers of a prompt. It needs Transformers and PyTorch.

    python prepare.py weights smollm2.bin
    python prepare.py prompt "Why is the sky blue?"

The first run downloads about 270 MB from the Hugging Face hub, and the file takes twice that.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAGIC = 0x6C6C6E6C
LAYER = (
    *("input_layernorm", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"),
    *("post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
)


def token_bytes(tokenizer: transformers.PreTrainedTokenizerBase, count: int) -> list[bytes]:
    """A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 up."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    spelled = {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}
    return [bytes(map(spelled.__getitem__, token)) for token in tokenizer.convert_ids_to_tokens(list(range(count)))]


def write_weights(
    model: transformers.LlamaForCausalLM, pieces: Sequence[bytes], path: Path, context: int = 1024
) -> None:
    """Write the sizes, the tables of rotary positions, the weights in float32, and each token's bytes."""
    config, inner = model.config, model.model
    is_tied = model.lm_head.weight is inner.embed_tokens.weight
    sizes = [config.hidden_size, config.intermediate_size, config.num_hidden_layers, config.num_attention_heads]
    sizes += [config.num_key_value_heads, config.head_dim, config.vocab_size, context, config.eos_token_id, is_tied]
    angles = np.arange(context, dtype=np.float32)[:, None] * inner.rotary_emb.inv_freq.numpy()
    modules = [inner.embed_tokens, *(layer.get_submodule(name) for layer in inner.layers for name in LAYER), inner.norm]
    if not is_tied:
        modules.append(model.lm_head)
    with path.open("wb") as file:
        np.uint32([MAGIC, *sizes]).tofile(file)
        for table in ([config.rms_norm_eps, config.head_dim**-0.5], np.cos(angles), np.sin(angles)):
            np.float32(table).tofile(file)
        for module in modules:
            module.weight.detach().float().numpy().tofile(file)
        np.cumsum([0, *map(len, pieces)], dtype=np.uint32).tofile(file)
        file.write(b"".join(pieces))


def prompt_tokens(tokenizer: transformers.PreTrainedTokenizerBase, question: str) -> list[int]:
    chat = [{"role": "user", "content": question}]
    return tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["weights", "prompt"])
    parser.add_argument("value", help="the file to write, or the question")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    if options.what == "prompt":
        print(*prompt_tokens(tokenizer, options.value))
    else:
        model = transformers.LlamaForCausalLM.from_pretrained(MODEL)
        write_weights(model, token_bytes(tokenizer, model.config.vocab_size), Path(options.value))


if __name__ == "__main__":
    main()
