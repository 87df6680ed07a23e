"""A Llama decoder built on `kvfold.ops`: int8 weights, a paged int8 cache, and prompts of unlike length in one batch.

It takes its weights from a small random transformers model, and checks its logits against that model's.
"""

from itertools import accumulate

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from kvfold import ops

PAGES = 16


class Layer:
    def __init__(self, source, config):
        attention, mlp = source.self_attn, source.mlp
        self.qkv = ops.LowBitWeight(
            torch.cat([x.weight for x in (attention.q_proj, attention.k_proj, attention.v_proj)])
        )
        self.out = ops.LowBitWeight(attention.o_proj.weight)
        self.mlp = [ops.LowBitWeight(x.weight) for x in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
        self.norms = source.input_layernorm.weight, source.post_attention_layernorm.weight
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.head_dim, self.eps = config.head_dim, config.rms_norm_eps
        self.pool = ops.PagePool(PAGES, config.num_key_value_heads, config.head_dim, kv="int8")

    def __call__(self, x, positions, frequencies, table, slots):
        qkv = ops.linear(ops.rms_norm(x, self.norms[0], eps=self.eps), self.qkv)
        q, k, v = qkv.unflatten(1, (-1, self.head_dim)).split(self.heads, dim=1)
        self.pool.append(ops.rope(k, positions, frequencies), v, slots)
        attended = ops.attention(ops.rope(q, positions, frequencies), self.pool, table)
        self.pool.seal(table)  # packs the pages that this step filled
        x = x + ops.linear(attended.flatten(1), self.out)
        return x + ops.gated_mlp(ops.rms_norm(x, self.norms[1], eps=self.eps), *self.mlp)


class Decoder:
    def __init__(self, model, sequences):
        self.embedding, self.norm = model.model.embed_tokens, model.model.norm
        self.frequencies = model.model.rotary_emb.inv_freq
        self.layers = [Layer(layer, model.config) for layer in model.model.layers]
        self.head = ops.LowBitWeight(model.lm_head.weight)
        # Which page is whose is the runtime's business. One numbering serves every layer's pool.
        self.free_pages = list(range(PAGES))
        self.block_tables = torch.full((sequences, PAGES), -1)
        self.lengths = torch.zeros(sequences, dtype=torch.int64)

    def step(self, new_tokens):
        """Extend each sequence by its list of tokens, and return the logits after each one's last."""
        positions = []
        for row, tokens in enumerate(new_tokens):
            for position in range(self.lengths[row], self.lengths[row] + len(tokens)):
                if position % ops.PAGE_SIZE == 0:
                    self.block_tables[row, position // ops.PAGE_SIZE] = self.free_pages.pop()
                positions.append(position)
            self.lengths[row] += len(tokens)
        starts = torch.tensor([0, *accumulate(map(len, new_tokens))])
        table = ops.PaddedTable(self.block_tables, self.lengths, query_starts=starts)
        x = self.embedding(torch.tensor([token for tokens in new_tokens for token in tokens]))
        positions, slots = torch.tensor(positions), table.slots(len(x))
        for layer in self.layers:
            x = layer(x, positions, self.frequencies, table, slots)
        return ops.linear(self.norm(x[starts[1:] - 1]), self.head)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1))
    texts = [torch.randint(256, (length,)).tolist() for length in (150, 60, 3)]
    decoder = Decoder(model, len(texts))

    logits = decoder.step(texts)
    for _ in range(8):
        chosen = logits.argmax(dim=-1, keepdim=True).tolist()
        texts = [text + token for text, token in zip(texts, chosen, strict=True)]
        logits = decoder.step(chosen)

    expected = torch.stack([model(torch.tensor([text])).logits[0, -1] for text in texts])
    error = (logits - expected).norm() / expected.norm()
    print(f"generated {[text[-8:] for text in texts]}")
    print(f"the cache holds {sum(layer.pool.nbytes for layer in decoder.layers):,} bytes")
    print(f"the logits are within {error:.1%} of transformers' in float32")
    assert error < 0.08


if __name__ == "__main__":
    main()
