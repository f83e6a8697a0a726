"""How a model's hidden states become one vector, or one score, for a whole input."""

from typing import Literal

import msgspec

Task = Literal["embed", "score"]
# In the order in which sentence-transformers joins those that an older config switches on.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
HeadActivation = Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"]  # in torch.nn


class Projection(msgspec.Struct, frozen=True, kw_only=True):
    """A linear layer on the pooled vector."""

    name: str  # of its tensors, before `.weight`
    inputs: int
    outputs: int
    bias: bool = True
    activation: HeadActivation = "Identity"
    folder: str | None = None  # of its own weights; None if they are in the model's checkpoint


class Normalize(msgspec.Struct, frozen=True):
    """Scales the vector to unit length."""


class LabelLogits(msgspec.Struct, frozen=True):
    """The language model's logit of one token, less that of another if there is one."""

    true_token_id: int
    false_token_id: int | None = None


Step = Projection | Normalize | LabelLogits


class TextForm(msgspec.Struct, frozen=True, kw_only=True):
    """What is done to a text before it is tokenised."""

    prompts: tuple[tuple[str, str], ...] = ()  # by name: texts to put before an input
    default_prompt: str = ""
    pools_prompt: bool = True  # the prompt's tokens count in the pooled vector
    lower_case: bool = False
    as_chat: bool = False  # it is a message for the chat template, and the prompt the system's
    generation_prompt: bool = False  # the template then opens an answer


class PoolingSpec(msgspec.Struct, frozen=True, kw_only=True):
    task: Task
    modes: tuple[Mode, ...]  # their vectors are joined
    steps: tuple[Step, ...] = ()
    size: int  # of what the steps leave; 1 for a score
    # The last step, which a request may overrule: unit length for a vector, a sigmoid for a score.
    activation: bool
    dimensions: int | None = None  # vectors are cut to this, unless a request says otherwise
    text: TextForm = TextForm()
    generates: bool = False  # it is a language model too
    is_qwen_reranker: bool = False  # by its name, even if it was converted to a classifier

    @property
    def reads_every_token(self) -> bool:
        return self.modes != ("lasttoken",)

    @property
    def scores_by_logits(self) -> bool:
        return any(isinstance(step, LabelLogits) for step in self.steps)
