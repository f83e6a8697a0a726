"""sentence-transformers' side of `benchmarks.tasks.embeddings`, in a process of its own."""

import argparse
import json
import time

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sentence_transformers import SentenceTransformer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "dtype", "source", "--out"):
        parser.add_argument(name)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--try", dest="sizes", help="print the rate at each of these batch sizes")
    parser.add_argument("--rows", type=int)
    given = parser.parse_args()
    model = SentenceTransformer(given.model, model_kwargs={"dtype": getattr(torch, given.dtype)})
    began = time.perf_counter()
    table = pq.read_table(given.source)
    texts = table["text"].to_pylist()
    if given.sizes:
        sizes = list(map(int, given.sizes.split(",")))
        texts = _sample(texts, given.rows, max(sizes))
        model.encode(texts[:: -(-len(texts) // 256)])
        print(json.dumps({size: _rate(model, texts, size) for size in sizes}))
        return
    # As one tensor, which is quicker than the default of an array for each text.
    vectors = model.encode(texts, batch_size=given.batch_size, convert_to_tensor=True)
    numbers = pa.array(vectors.float().cpu().numpy().ravel())
    table = table.append_column(
        "embedding", pa.FixedSizeListArray.from_arrays(numbers, vectors.shape[1])
    )
    pq.write_table(table, given.out, use_dictionary=False, write_statistics=False)
    print(time.perf_counter() - began)


def _sample(texts: list[str], rows: int, batch_size: int) -> list[str]:
    """Evenly spread batches of the whole job, which the library sorts by length.

    In a random sample, a large batch would have far more padding than it has in the job.
    """
    ordered, count = sorted(texts, key=len), max(min(rows, len(texts)) // batch_size, 1)
    middles = (len(texts) * (2 * n + 1) // (2 * count) for n in range(count))
    firsts = (max(middle - batch_size // 2, 0) for middle in middles)
    return [text for first in firsts for text in ordered[first : first + batch_size]]


def _rate(model: SentenceTransformer, texts: list[str], batch_size: int) -> int:
    began = time.perf_counter()
    model.encode(texts, batch_size=batch_size, convert_to_tensor=True).cpu()
    return round(len(texts) / (time.perf_counter() - began))


if __name__ == "__main__":
    main()
