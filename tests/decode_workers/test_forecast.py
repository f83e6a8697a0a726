from itertools import product
from types import SimpleNamespace

import numpy as np

from decode_workers.forecast import LengthEstimator
from protocol.requests import Request, Sampling, Tokens


def test_many_choices_get_the_estimates_that_each_would_get_alone():
    cases = list(product([1, 30, 900], [1, 10, 300, 5000], [False, True]))
    estimator, alone = LengthEstimator(), []
    short = SimpleNamespace(request=Request(Tokens([1]), Sampling()))
    for _ in range(300):
        estimator.learn(short, 40)
    for generated, left, ignore_eos in cases:
        request = Request(Tokens([1]), Sampling(ignore_eos=ignore_eos))
        seq_group = SimpleNamespace(request=request, max_tokens=generated + left)
        alone.append(estimator.remaining(seq_group, generated))
    assert estimator.all_remaining(*map(np.array, zip(*cases, strict=True))).tolist() == alone
    assert {16, 39, 450, 5000} < set(alone)
