"""The chart shows what the tables say."""

import re

from benchmarks.chart import PAGE, Bar, read_jobs


def test_a_peer_is_drawn_against_the_limit_of_its_job():
    page = """
| Shape | Prompt/output tokens | Peer | Tokens/s |
|---|---|---|---|
| A, FP8 | 1/2 | vLLM | 1,000 |

| Shape | Prompt/output tokens | Tokens/s | Share of the limit | Error |
|---|---|---|---|---|
| A, FP8 | 1/2 | 2,000 | 80% | |

| Prompt/output tokens | Tokens/s |
|---|---|
| 1/2 | 7 |
"""
    assert read_jobs(page) == {
        ("A, FP8", "1/2"): [Bar("splitbatch", "2,000", 80), Bar("vLLM", "1,000", 40)]
    }


def test_the_chart_was_drawn_from_the_present_tables():
    labels = re.findall(r">([^<]+)</text>", PAGE.with_suffix(".svg").read_text())
    jobs = read_jobs(PAGE.read_text())
    wanted = {text for job, bars in jobs.items() for text in (*job, *(bar.rate for bar in bars))}
    assert len(jobs) > 20
    assert wanted <= set(labels), "run `python -m benchmarks.chart`"
