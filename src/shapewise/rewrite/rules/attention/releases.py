"""The release of onnxruntime from which each form of attention is right on the CPU."""

from shapewise.rewrite.options import Release

# Standard Attention
SHARED_HEADS = Release(1, 24)  # 1.23.0 pairs query heads with the wrong key heads
CAP_BEFORE_MASK = Release(1, 27)  # earlier ones cap the masked scores, which gives those keys weight again
ZERO_ROWS = Release(1, 28)  # a row whose mask is all -inf gives zeros, where earlier ones give NaNs

# MultiHeadAttention
EMPTY_INPUTS = Release(1, 29)  # earlier ones kill the process

# GroupQueryAttention
NOT_CAUSAL = Release(1, 30)  # the attribute `causal`
QUERY_LENGTHS = Release(1, 32)  # the input `query_seqlens`, without which a batch cannot add several tokens to a cache
