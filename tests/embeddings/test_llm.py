"""`LLM.embed` and `LLM.score`."""

import pyarrow as pa
import pytest
import torch

from splitbatch import LLM, EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput
from tests.pooling_models import TEXTS, assert_close

pytestmark = pytest.mark.slow


def test_embed(embedder, tmp_path):
    expected = torch.stack([embedder.mean_vector(text) for text in TEXTS])
    ids = embedder.tokenizer(TEXTS).input_ids
    with LLM(embedder.folder, runner="pooling", device="cpu", home=tmp_path) as llm:
        outputs = llm.embed([*TEXTS[:3], {"prompt_token_ids": ids[3]}])
        assert all(isinstance(each, EmbeddingRequestOutput) and each.finished for each in outputs)
        assert_close([each.outputs.embedding for each in outputs], expected)
        assert [each.prompt_token_ids for each in outputs] == ids
        assert [each.request_id for each in outputs] == ["0", "1", "2", "3"]
        params = [PoolingParams(dimensions=3), PoolingParams()]
        assert [x.outputs.hidden_size for x in llm.embed(TEXTS[:2], pooling_params=params)] == [
            3,
            64,
        ]
        [asked] = llm.embed("town", prompt_name="query")
        assert_close(asked.outputs.embedding, embedder.mean_vector("query: town"))

        with pytest.warns(UserWarning, match="1 of 2 rows failed"):
            bad, good = llm.embed(["town " * 100, "town"])
        assert (
            bad.outputs is None and bad.error.startswith("context_length_exceeded") and good.outputs
        )
        with pytest.warns(UserWarning, match="cut the prompt of 1"):
            assert (
                len(llm.embed("town " * 100, truncate_prompt_tokens=-1)[0].prompt_token_ids) == 80
            )

        table = llm.map(pa.table({"text": TEXTS}), "{{ text }}", embed=True)
        assert table["embedding"].type == pa.list_(pa.float32(), 64)
        assert_close(table["embedding"].to_pylist(), expected)
        assert llm.embed([]) == []
        with pytest.raises(ValueError, match="dimensions"):
            llm.embed("town", pooling_params=PoolingParams(dimensions=0))
        with pytest.raises(ValueError, match="cannot generate; it can embed"):
            llm.generate("town")
        with pytest.raises(ValueError, match="cannot score; it can embed"):
            llm.score("a", "b")
    assert not list(tmp_path.glob("jobs/batch_*"))


def test_score(reranker, tmp_path):
    texts = TEXTS[:3]
    with LLM(reranker.folder, task="score", device="cpu", home=tmp_path) as llm:
        outputs = llm.score("which?", texts)
        assert all(isinstance(each, ScoringRequestOutput) for each in outputs)
        expected = torch.cat([reranker.output("which?", text) for text in texts]).sigmoid()
        assert_close([each.outputs.score for each in outputs], expected)
        raw = llm.score(texts, texts[::-1], pooling_params=PoolingParams(use_activation=False))
        expected = torch.cat(
            [reranker.output(*pair) for pair in zip(texts, texts[::-1], strict=True)]
        )
        assert_close([each.outputs.score for each in raw], expected)
        with pytest.raises(ValueError, match="2 queries and 3 documents"):
            llm.score(texts[:2], texts)
