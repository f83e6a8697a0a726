from queue import SimpleQueue
from threading import Thread

from model_specs.load import load_spec
from protocol.config import Config
from protocol.messages import Prefill, Reset
from protocol.requests import Constraint
from splitbatch._worker.reader import Reader
from tests.cluster import texts
from tests.tokenization.rows import row as request
from tokenization.grammars import Grammars
from tokenization.tokenizer import Tokenizer


def rows(count, words):
    """Each has a long grammar of its own."""
    choices = [[f"{row} word {word}" for word in range(words)] for row in range(count)]
    return [{"prompt": "a", "max_tokens": 32, "guided_choice": one} for one in choices]


def test_rows_with_long_grammars_are_answered_and_a_cancel_leaks_nothing(cluster):
    client, wanted = cluster.client, rows(3, 500)
    cancelled = client.submit(rows(40, 3000))
    cluster.wait_for_rows(cancelled)
    client.cancel(cancelled)
    job = client.submit(wanted)
    client.wait(job)
    for text, row in zip(texts(client.results(job)), wanted, strict=True):
        assert text in row["guided_choice"]


def test_a_reset_does_not_wait_for_the_grammars_of_the_rows_that_it_drops(tiny_model):
    spec, tokenizer = load_spec(Config(model=str(tiny_model))), Tokenizer(tiny_model)
    inbox = SimpleQueue()
    reader = Reader(spec, tokenizer, Grammars(tokenizer, vocab_size=500), 100, inbox.put)
    long = request(constraint=Constraint("regex", "a" * 5000, "guided_regex"))
    commands = [Prefill(1, long, [0], 100), Reset("a new coordinator")]
    reader.commands.put(commands)
    Thread(target=reader.read, daemon=True).start()  # and none that compiles
    assert inbox.get(timeout=10) is commands[1]
