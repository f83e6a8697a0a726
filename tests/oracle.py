"""What transformers says, in float32 on the CPU."""

from functools import cache

import torch
import transformers

from protocol.requests import Generation, Score


@cache
def reference(model, dtype):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).eval()
    if loaded.config.model_type == "gpt_oss":  # transformers 5.17 takes 7, whatever the config says
        for layer in loaded.model.layers:
            layer.mlp.experts.limit = loaded.config.swiglu_limit
    return loaded


@torch.no_grad()
def logprobs(model, ids, dtype=torch.float32):
    """[len(ids), vocabulary]: row i is the distribution of the token after ids[i]."""
    return reference(model, dtype)(torch.tensor([ids])).logits[0].float().log_softmax(-1)


def scored(model, prompt, tokens, dtype):
    rows = logprobs(model, prompt + tokens, dtype)[len(prompt) - 1 :]
    return Generation(tokens, [Score(float(rows[i, token]), []) for i, token in enumerate(tokens)])


@torch.no_grad()
def greedy(model, ids, max_tokens, **settings):
    """The new tokens, with the EOS token if one ends them."""
    prompt = torch.tensor([ids])
    output = reference(model, torch.float32).generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=max_tokens,
        do_sample=False,
        pad_token_id=0,
        **settings,
    )
    return output[0, len(ids) :].tolist()


def logprob_errors(model, prompt, generation):
    """How far each generated token's logprob is from transformers', given the same tokens."""
    expected = logprobs(model, prompt + generation.tokens)[len(prompt) - 1 :]
    pairs = zip(generation.tokens, generation.scores, strict=True)
    return [abs(score.logprob - float(expected[i, t])) for i, (t, score) in enumerate(pairs)]
