"""SmolVLM and Idefics3, whose decoder is a Llama."""

from model_specs.families.llama import Llama


class Idefics3(Llama, frozen=True, kw_only=True):
    text_type: str = "llama"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text_type != "llama":
            raise ValueError(f"its decoder is a {self.text_type}, and only llama is supported")

    def unused_tensors(self) -> tuple[str, ...]:
        """The decoder has no use for the vision tower."""
        return *super().unused_tensors(), "vision_model.*", "connector.*"
