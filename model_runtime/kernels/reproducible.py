"""The kernels of `--reproducible`, whose every sum has an order that the step does not change.

The others need no second version: each of their programs has one token, or treats its tokens alike.
"""

from functools import partial

from model_runtime.kernels import Kernels
from model_runtime.kernels.reference import fixed_order


def in_fixed_order(kernels: Kernels) -> Kernels:
    return (_triton if kernels.in_triton else _reference)(kernels)._replace(fixed_order=True)


def _triton(kernels: Kernels) -> Kernels:
    from model_runtime.kernels.products import plain_product
    from model_runtime.kernels.recurrent import delta_by_token

    return kernels._replace(
        decode_attention=partial(kernels.decode_attention, fixed_order=True),
        prefill_attention=partial(kernels.prefill_attention, fixed_order=True),
        delta_decode=delta_by_token.delta_decode,
        delta_prefill=delta_by_token.delta_prefill,
        block_product=partial(kernels.block_product, fixed_order=True),
        four_bit_product=partial(kernels.four_bit_product, fixed_order=True),
        experts=partial(kernels.experts, fixed_order=True),
        linear=plain_product.linear,
    )


def _reference(kernels: Kernels) -> Kernels:
    linear, elementwise = fixed_order.linear, fixed_order.elementwise
    return kernels._replace(
        gated_activation=partial(kernels.gated_activation, elementwise=elementwise),
        gate_heads=partial(kernels.gate_heads, elementwise=elementwise),
        decode_attention=fixed_order.decode_attention,
        prefill_attention=fixed_order.prefill_attention,
        delta_decode=fixed_order.delta_decode,
        delta_prefill=fixed_order.delta_prefill,
        channel_product=partial(kernels.channel_product, linear=linear),
        block_product=partial(kernels.block_product, linear=linear),
        four_bit_product=partial(kernels.four_bit_product, linear=linear),
        experts=partial(kernels.experts, linear=linear, elementwise=elementwise),
        linear=linear,
        elementwise=elementwise,
    )
