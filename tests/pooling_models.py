"""Small random models that embed or score, and what transformers computes with them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.tiny_models import CORPUS, randomise, save_model

TEXTS = [
    "the river runs",
    "Name one thing that you would bring to a desert island, and say why you chose it!",
    "town",
    "the valley and the town stands on its northern bank, Zoë's café 北 " * 2,
]
LONGEST = 96
QWEN_RERANKER_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def save_encoder(folder, architecture="BertModel", **settings):
    """With a WordPiece tokenizer for BERT, and a byte-level one for the others."""
    kind = getattr(transformers, architecture)
    is_bert = kind.config_class.model_type == "bert"
    sizes = {
        "vocab_size": 371,
        "hidden_size": 64,
        "intermediate_size": 90,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": LONGEST if is_bert else LONGEST + 2,
        "type_vocab_size": 2 if is_bert else 1,
    }
    model = kind(kind.config_class(**sizes | settings))
    randomise(model)
    for name, parameter in model.named_parameters():
        if name.endswith("LayerNorm.weight"):
            parameter.data += 1
    model.save_pretrained(folder)
    (_word_pieces() if is_bert else _byte_pairs()).save_pretrained(folder)
    return folder


def _word_pieces():
    letters = [*"abcdefghijklmnopqrstuvwxyz0123456789,.!'"]
    words = sorted({word for text in CORPUS for word in text.split() if word.isalpha()})
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = dict.fromkeys([*special, *letters, *(f"##{x}" for x in letters), *words])
    return transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})


def _byte_pairs():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=360,
        special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    learned = json.loads(tokenizer.to_str())["model"]
    return transformers.RobertaTokenizer(learned["vocab"], list(map(tuple, learned["merges"])))


def save_decoder(folder, architecture="Qwen3Model", **settings):
    """Qwen3, whose tokenizer ends a text as Qwen3-Embedding's does if the model has no head."""
    save_model(folder, "Qwen3", **settings)
    if architecture != "Qwen3ForCausalLM":
        torch.manual_seed(0)
        kind = getattr(transformers, architecture)
        kind.from_pretrained(folder, num_labels=1, pad_token_id=0).save_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    source = json.loads(tokenizer.to_str())
    source["model"]["vocab"] |= {
        "yes": tokenizer.get_vocab_size(),
        "no": tokenizer.get_vocab_size() + 1,
    }
    tokenizer = Tokenizer.from_str(json.dumps(source))
    tokenizer.add_tokens(["<think>", "</think>"])
    if architecture == "Qwen3Model":
        tokenizer.post_processor = processors.TemplateProcessing(
            single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = folder / "tokenizer_config.json"
    settings.write_text(
        json.dumps(json.loads(settings.read_text()) | {"pad_token": "<|endoftext|>"})
    )
    return folder


def add_modules(folder, *modules, longest=None, **settings):
    """Writes sentence-transformers' files. Each module is its class's name and its config."""
    listed = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    ]
    for index, (kind, config) in enumerate(modules, 1):
        path, name = f"{index}_{kind}", f"sentence_transformers.models.{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": name})
        if config:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(config))
        if kind == "Dense":
            generator, outputs = torch.Generator().manual_seed(index), config["out_features"]
            tensors = {
                "linear.weight": torch.randn(outputs, config["in_features"], generator=generator)
                / 9,
                "linear.bias": torch.randn(outputs, generator=generator) / 3,
            }
            save_file(tensors, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": longest}))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return folder


def pooling(*modes):
    return "Pooling", {"embedding_dimension": 64, "pooling_mode": modes}


NORMALIZE = "Normalize", None


class Oracle:
    """transformers' own model and tokenizer, on one input at a time."""

    def __init__(self, folder, kind="AutoModel"):
        self.folder = folder
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32).eval()

    @torch.no_grad()
    def output(self, *texts, **options):
        """The hidden states [T, hidden], or the logits."""
        return self.model(**self.tokenizer(*texts, return_tensors="pt", **options))[0][0]

    def mean_vector(self, text, **options):
        return torch.nn.functional.normalize(self.output(text, **options).mean(0), dim=0)

    def dense(self, path, x):
        tensors = load_file(self.folder / path / "model.safetensors")
        return torch.tanh(tensors["linear.weight"] @ x + tensors["linear.bias"])


def assert_close(found, expected, tolerance=2e-5):
    found, expected = torch.as_tensor(found).float(), torch.as_tensor(expected).float()
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
