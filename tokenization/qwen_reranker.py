"""The prompt that Qwen3-Reranker was trained on. Its first revisions have a chat model's."""

import re

from protocol.errors import RowError

_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: "
)
_ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"
# Jinja drops a newline that ends a template, or follows a block.
TEMPLATE = (
    f"{_OPENING}{{{{ messages[0].content if messages[2] else {_WEB_SEARCH!r} }}}}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}"
    f"{{{{ {_ENDING!r} }}}}"
)

_QUERY = re.compile(f"{re.escape(_OPENING)}(.*?)\n<Query>: (.*)\n", re.DOTALL)
_DOCUMENT = re.compile(f"<Document>: (.*){re.escape(_ENDING)}", re.DOTALL)


def bare_pair(instruction: str, query: str, document: str) -> list[str]:
    """The same three, less the prompt if the pair has it already. Raises RowError.

    vLLM and sentence-transformers once only joined a pair, so their scripts write the prompt out.
    """
    if not query.startswith("<|im_start|>"):
        return [instruction, query, document]
    asked = query.endswith("\n") and _QUERY.fullmatch(query)  # else it would try every split
    if asked and (shown := _DOCUMENT.fullmatch(document)):
        return [asked[1], asked[2], shown[1]]
    message = (
        "the query begins a prompt of its own, but the model's prompt is put around each pair: "
        "give only the query and the document, and any instruction as instruction"
    )
    raise RowError("invalid_value", message, "query")
