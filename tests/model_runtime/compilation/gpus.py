"""The GPUs that kernels are compiled for, by compute capability."""

# The most that one block may ask for, in bytes: NVIDIA's "maximum amount of shared memory per
# thread block". 8.6 has as little as 8.9, and takes the same tilings.
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
TENSOR_MEMORY_COLUMNS = 512  # only 10.0 has any

EVERY = tuple(SHARED_MEMORY)
WITH_FP8, HOPPER = (89, 90, 100, 120), (90,)

# The kernels that are not chosen on every GPU.
ONLY_ON = {
    "model_runtime.kernels.products.block_product._block_product": WITH_FP8,
    "model_runtime.kernels.pointwise._quantize": WITH_FP8,
    "model_runtime.kernels.products.channel_product._channel_product": HOPPER,
    "model_runtime.kernels.products.gated_product._gated_product": HOPPER,
    "model_runtime.kernels.attention.prefill_attention._flatten": HOPPER,
}
