"""Every pair of TP sizes, between real worker processes, with the test choosing the pair."""

import itertools

import msgspec
import pytest
import zmq

from model_specs.sharding import rank_heads
from protocol import messages as m
from protocol.errors import UsageError
from protocol.frames import Frame
from protocol.requests import Generation, Score
from tests import oracle
from tests.cluster import flags
from tests.stages.rig import random_ids, request
from tests.tiny_models import FAMILIES, WINDOW, save_model
from tokenization.tokenizer import Tokenizer


class Operator:
    """Speaks the coordinator's end of the protocol, one command at a time."""

    def __init__(self, socket):
        self._socket, self._lines, self._events = socket, {}, []
        self.hellos = {}

    def send(self, group, command):
        route, first, numbers = self._lines[group]
        frame = Frame(first.version, first.process, first.join, 1, next(numbers), [command])
        self._socket.send_multipart([route, msgspec.msgpack.encode(frame)])

    def expect(self, kind):
        while not (found := [event for event in self._events if isinstance(event, kind)]):
            assert self._socket.poll(180_000), "the workers have gone quiet"
            route, data = self._socket.recv_multipart()
            frame = msgspec.msgpack.decode(data, type=Frame[list[m.Event]])
            for event in frame.body:
                assert not isinstance(event, m.Failed | m.PullFailed), event
                if not isinstance(event, m.Hello):
                    self._events.append(event)
                elif event.group not in self.hellos:
                    self.hellos[event.group] = event
                    self._lines[event.group] = route, frame, itertools.count()
                    self._events.append(event)
                    self.send(event.group, m.Abort(0))  # any first frame lets it in
        self._events.remove(found[0])
        return found[0]


def worst_error_of_each_pair(
    sandbox, model, prefill_sizes, decode_sizes, *options, reference=None, tokens=12
):
    """`reference` is the checkpoint that transformers loads, if it is another."""
    address = f"ipc://@{sandbox.folder.name}-{id(sandbox)}"
    groups = [("prefill", tp) for tp in prefill_sizes] + [("decode", tp) for tp in decode_sizes]
    workers = [
        sandbox.start(
            "worker",
            *flags(
                role=role,
                tp=tp,
                group=f"{role}{tp}",
                model=model,
                coordinator_url=address,
                kv_cache_tokens=1024,
                prefill_chunk=48,
                threads=1,
                max_sequences=8,
            ),
            *options,
        )
        for role, tp in groups
    ]
    tokenizer, errors = Tokenizer(model), {}
    ids = {tokenizer.token_bytes(token): token for token in range(360)}
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.linger = 0
        socket.bind(address)
        operator = Operator(socket)
        for _ in groups:
            operator.expect(m.Hello)
        for attempt, pair in enumerate(itertools.product(prefill_sizes, decode_sizes), 1):
            source, target = f"prefill{pair[0]}", f"decode{pair[1]}"
            prompt = random_ids(70, attempt)
            # Ids beyond the tokenizer have no bytes to be known by.
            unnamed = dict.fromkeys(range(360, 371), -100.0)
            row = request(prompt, temperature=1, logprobs=0, logit_bias=unnamed, max_tokens=tokens)
            operator.send(source, m.Prefill(attempt, row, [0], 1024))
            handoff = operator.expect(m.Held).handoff
            operator.send(target, m.Decode(attempt, row, handoff, operator.hellos[source].source))
            assert operator.expect(m.Decoding).kv_bytes > 0
            operator.send(source, m.Release(attempt))
            scored = operator.expect(m.Finished).choice.logprobs
            answer = Generation(
                [ids[x.token] for x in scored], [Score(x.logprob, []) for x in scored]
            )
            assert len(answer.tokens) == tokens
            errors[pair] = max(oracle.logprob_errors(reference or model, prompt, answer))
        for group in operator.hellos:
            operator.send(group, m.Dismiss())
        for worker in workers:
            worker.wait()
    return errors


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
        {"num_key_value_heads": 2, "family": "Qwen3", "tie_word_embeddings": True},
        {"num_key_value_heads": 8, "family": "Qwen2"},
    ],
    ids=lambda settings: f"{settings['num_key_value_heads']} KV heads",
)
def test_logprobs_match_transformers_for_every_pair(sandbox, tmp_path, settings):
    model = save_model(tmp_path / "model", num_attention_heads=8, **settings)
    steps = ("--decode-steps", settings["num_key_value_heads"])  # so rounds meet TP too
    errors = worst_error_of_each_pair(sandbox, model, [1, 2, 4], [1, 2, 4], *steps)
    assert len(errors) == 9
    assert max(errors.values()) < 1e-3, errors


@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=[pytest.mark.slow] * (x != "gemma4 mixture")) for x in FAMILIES],
)
def test_each_family_matches_transformers_at_prefill_tp_3_and_decode_tp_2(
    sandbox, tmp_path, family
):
    model = save_model(tmp_path / "model", **FAMILIES[family])
    assert worst_error_of_each_pair(sandbox, model, [3], [2], tokens=3 * WINDOW)[3, 2] < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_groups_of_layers_cross_between_unequal_sizes_over_nixl(sandbox, tmp_path, family):
    pytest.importorskip("nixl")
    model = save_model(tmp_path / "model", **FAMILIES[family])
    errors = worst_error_of_each_pair(sandbox, model, [2], [1, 3], "--kv-transport", "nixl")
    assert max(errors.values()) < 1e-3, errors


@pytest.mark.slow
def test_fp8_loses_under_twice_as_much_at_tp_2_as_at_tp_1(sandbox, tmp_path):
    """Each rank scales its own columns, so the two round differently."""
    model = save_model(tmp_path / "model", intermediate_size=96)
    errors = worst_error_of_each_pair(sandbox, model, [1, 2], [1, 2], "--quantization", "fp8")
    assert 1e-2 < errors[2, 2] < 2 * errors[1, 1], errors


@pytest.mark.gpu
def test_unequal_sizes_share_a_gpu_over_gloo_and_cuda_ipc(sandbox, tmp_path):
    shape = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "hidden_size": 72}
    model = save_model(tmp_path / "model", **shape)
    options = ("--device", "cuda", "--dtype", "float32", "--kv-transport", "cuda-ipc")
    errors = worst_error_of_each_pair(sandbox, model, [2], [1, 3], *options)
    assert len(errors) == 2
    assert max(errors.values()) < 1e-3, errors


@pytest.mark.gpu
def test_experts_of_unequal_sizes_share_a_gpu(sandbox, tmp_path):
    model = save_model(tmp_path / "model", **FAMILIES["qwen3_moe"])
    options = ("--device", "cuda", "--dtype", "float32")
    assert worst_error_of_each_pair(sandbox, model, [3], [2], *options)[3, 2] < 1e-3


@pytest.mark.gpu
def test_state_crosses_between_unequal_sizes_over_cuda_ipc(sandbox, tmp_path):
    model = save_model(tmp_path / "model", **FAMILIES["qwen3_next"])
    options = ("--device", "cuda", "--dtype", "float32", "--kv-transport", "cuda-ipc")
    errors = worst_error_of_each_pair(sandbox, model, [3], [1, 2], *options, tokens=40)
    assert max(errors.values()) < 1e-3, errors


def test_an_impossible_size_is_refused_with_those_that_work():
    with pytest.raises(UsageError, match=r"size 10 cannot split 9 .* 1 to 9"):
        rank_heads(9, 3, 10, 0)
