"""Prefills a prompt in one process and decodes it in another, with Towline moving the KV cache.

    pip install . torch transformers
    python examples/prefill_decode.py "Why is the sky blue?"

It fails unless the tokens are those that `generate` gives in a single process.
"""

import argparse
import multiprocessing
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import towline


def load(model_name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)


@torch.no_grad()
def prefill(model_name: str, prompt: list[int], decoder_address: str) -> None:
    with towline.Engine() as engine:
        decoder = engine.connect(decoder_address)
        output = load(model_name)(torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
        remote = decoder.lookup("kv")
        batch, offset = towline.Batch(), 0
        for layer in output.past_key_values.layers:
            for tensor in layer.keys, layer.values:
                batch.add(engine.register(tensor.contiguous()), remote, remote_offsets=offset)
                offset += tensor.nbytes
        first_token = engine.register(output.logits[0, -1].argmax())
        batch.add(first_token, decoder.lookup("first token"))
        decoder.write_batch(batch, notify="kv").wait()


def receive_cache(model: Any, model_name: str, prompt: list[int]) -> tuple[torch.Tensor, int]:
    """Gives the keys and values of each layer, and the token that follows the prompt."""
    config = model.config
    shape = config.num_hidden_layers, 2, 1, config.num_key_value_heads, len(prompt), config.head_dim
    cache, first_token = torch.zeros(shape), torch.zeros((), dtype=torch.int64)
    with towline.Engine() as engine:
        engine.register(cache).grant("write", name="kv")
        engine.register(first_token).grant("write", name="first token")
        listener = engine.listen("127.0.0.1")
        arguments = model_name, prompt, listener.address
        prefiller = multiprocessing.get_context("spawn").Process(target=prefill, args=arguments)
        prefiller.start()
        engine.arrival("kv", timeout=600)
        prefiller.join()
    return cache, int(first_token)


def generate(model: Any, tokens: list[int], count: int, cache: DynamicCache | None) -> list[int]:
    ids = torch.tensor([tokens])
    mask = torch.ones_like(ids)
    output = model.generate(
        ids, attention_mask=mask, past_key_values=cache, max_new_tokens=count, do_sample=False
    )
    return list(output[0, len(tokens) :].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description="Splits prefill and decode over two processes.")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()

    tokenizer, model = AutoTokenizer.from_pretrained(options.model), load(options.model)
    chat = [{"role": "user", "content": options.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    received, first_token = receive_cache(model, options.model, prompt)
    print(f"received {received.nbytes:,} bytes of KV cache for {len(prompt)} tokens")
    split = [first_token]
    if first_token != tokenizer.eos_token_id and options.tokens > 1:
        cache = DynamicCache(config=model.config)
        for index, (keys, values) in enumerate(received):
            cache.update(keys, values, index)
        # With the prompt's cache in place, this computes only what comes after it.
        split += generate(model, [*prompt, first_token], options.tokens - 1, cache)
    print(tokenizer.decode(split, skip_special_tokens=True))

    if split != generate(model, prompt, options.tokens, None):
        sys.exit("a single process gives other tokens")
    print(f"a single process gives the same {len(split)} tokens")


if __name__ == "__main__":
    main()
