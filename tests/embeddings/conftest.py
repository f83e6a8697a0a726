import pytest

from tests.pooling_models import NORMALIZE, Oracle, add_modules, pooling, save_encoder


@pytest.fixture(scope="package")
def embedder(tmp_path_factory):
    """A tiny BERT that takes 80 tokens."""
    folder = save_encoder(tmp_path_factory.mktemp("embedder"))
    add_modules(folder, pooling("mean"), NORMALIZE, longest=80, prompts={"query": "query: "})
    return Oracle(folder)


@pytest.fixture(scope="package")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    save_encoder(folder, "BertForSequenceClassification", num_labels=1)
    return Oracle(folder, "AutoModelForSequenceClassification")
