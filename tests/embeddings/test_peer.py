"""Published models, and the files that sentence-transformers saves, against that library."""

import pytest
import torch

from tests.cluster import read_rows
from tests.pooling_models import TEXTS, assert_close, save_decoder, save_encoder
from tests.stages.pooling_rig import PoolingRig

pytestmark = pytest.mark.slow

VARIED = [
    *TEXTS,
    "query: How many people live in Berlin?",
    "  Berlin has 3,520,031 registered inhabitants.\n\tIts area is 891.82 km². ",
    "Die Straße ist naß. 東京は日本の首都です。 Привет! 🙂 [SEP] x" + "y" * 120,
    "A text that is far longer than the model takes, and so is cut. " * 200,
]


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


def bodies(sandbox, model, rows):
    sandbox.write_rows("in.jsonl", [row | {"truncate_prompt_tokens": -1} for row in rows])
    sandbox.run("run", "in.jsonl", "-o", "out.jsonl", "--model", model)
    return [row["response"]["body"] for row in read_rows(sandbox.folder / "out.jsonl")]


@pytest.mark.weights
@pytest.mark.parametrize(
    "model", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
)
def test_published_embedders(sandbox, library, model):
    [body] = bodies(sandbox, model, [{"url": "/v1/embeddings", "input": VARIED}])
    expected = library.SentenceTransformer(model, device="cpu").encode(VARIED)
    assert_close([item["embedding"] for item in body["data"]], expected, 1e-5)


@pytest.mark.weights
def test_a_published_cross_encoder(sandbox, library):
    model, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    rows = [{"text_1": query, "text_2": VARIED}, {"query": query, "documents": VARIED}]
    scored, ranked = bodies(sandbox, model, rows)
    peer = library.CrossEncoder(model, device="cpu")
    assert_close([x["score"] for x in scored["data"]], peer.predict([(query, x) for x in VARIED]))
    order = [result["corpus_id"] for result in peer.rank(query, VARIED)]
    assert [result["index"] for result in ranked["results"]] == order


@pytest.mark.parametrize("is_encoder", [True, False])
def test_an_embedder_as_the_library_saves_it(tmp_path, library, is_encoder):
    """It gives a text to the chat template, if the tokenizer has one."""
    from sentence_transformers.sentence_transformer import modules

    base = (save_encoder if is_encoder else save_decoder)(tmp_path / "base")
    torch.manual_seed(0)
    steps = [
        modules.Transformer(str(base), max_seq_length=90),
        modules.Pooling(64, ("cls", "max") if is_encoder else ("lasttoken", "weightedmean")),
        modules.Dense(128, 48),
        modules.Dense(48, 32, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    prompts = {"query": "query: ", "passage": "passage: "}
    peer = library.SentenceTransformer(
        modules=steps, prompts=prompts, default_prompt_name="passage"
    )
    peer.save(str(tmp_path / "saved"), create_model_card=False)
    rig, texts = PoolingRig(tmp_path / "saved"), TEXTS[:3]
    assert rig.spec.context == 90
    assert_close(rig.embed(texts), peer.encode(texts))
    assert_close(rig.embed(texts, prompt_name="query"), peer.encode_query(texts))


@pytest.mark.parametrize("is_encoder", [True, False])
def test_a_reranker_as_the_library_saves_it(tmp_path, library, is_encoder):
    if is_encoder:
        base = save_encoder(tmp_path / "base", "BertForSequenceClassification", num_labels=1)
    else:
        base = save_decoder(tmp_path / "base", "Qwen3ForCausalLM")
    options = {"prompts": {"query": "Find rivers. "}, "default_prompt_name": "query"}
    peer = library.CrossEncoder(str(base), activation_fn=torch.nn.Identity(), **options)
    peer.save(str(tmp_path / "saved"), create_model_card=False)
    expected = peer.predict([("which?", text) for text in TEXTS[:3]])
    assert_close(PoolingRig(tmp_path / "saved").score("which?", TEXTS[:3]), expected)
