"""Multi-head latent attention on a cached prefix: two requests share a document's pages, then prefill and decode."""

import torch

from kvfold import ops

HEADS, NOPE, ROPE, VALUE, RANK = 4, 32, 16, 32, 128
SCALE = (NOPE + ROPE) ** -0.5


def project(tokens):
    """Stands in for a model's projections: q_nope, q_pe after RoPE, ckv after its RMSNorm, and k_pe after RoPE."""
    return [torch.randn(tokens, *shape) for shape in ((HEADS, NOPE), (HEADS, ROPE), (RANK,), (ROPE,))]


def main():
    torch.manual_seed(0)
    kv_b_proj = torch.randn(HEADS * (NOPE + VALUE), RANK) / RANK**0.5
    projection = ops.LatentProjection(kv_b_proj, HEADS, NOPE)
    pool = ops.LatentPool(8, RANK, ROPE, kv="int8")

    # The document fills pages 5 and 2. Once sealed they cannot change, so any number of sequences can share them.
    document = ops.RaggedTable(indptr=[0, 2], indices=[5, 2], last_page_len=[64])
    _, _, ckv, k_pe = project(128)
    pool.append(ckv, k_pe, document.slots(128))
    pool.seal(document)

    # Two questions about it, of 20 and 9 tokens, and a request of 30 tokens that has nothing cached.
    indptr, indices = [0, 3, 6, 7], [5, 2, 0, 5, 2, 1, 7]
    table = ops.RaggedTable(indptr, indices, last_page_len=[20, 9, 30], query_starts=[0, 20, 29, 59])
    q_nope, q_pe, ckv, k_pe = project(59)
    pool.append(ckv, k_pe, table.slots(59))
    expanded = ops.mla_prefill(q_nope, q_pe, pool, table, projection, scale=SCALE)
    absorbed = ops.mla_attention(q_nope, q_pe, pool, table, projection, scale=SCALE)
    difference = (absorbed - expanded).norm() / expanded.norm()
    print(f"prefill gave {list(expanded.shape)}; the absorbed route differs by {difference:.2%}")
    assert difference < 0.03

    # One more token each. Decode absorbs the weights, and reads the packed latents where they lie.
    table = ops.RaggedTable(indptr, indices, last_page_len=[21, 10, 31])
    q_nope, q_pe, ckv, k_pe = project(3)
    pool.append(ckv, k_pe, table.slots(3))
    out = ops.mla_attention(q_nope, q_pe, pool, table, projection, scale=SCALE)
    print(f"decode gave {list(out.shape)} from {pool.nbytes:,} bytes of pages")


if __name__ == "__main__":
    main()
