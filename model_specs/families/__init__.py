"""The model families, by config.json's `model_type`."""

from model_specs.families.base import Family
from model_specs.families.gemma3 import Gemma3
from model_specs.families.gemma4 import Gemma4, Gemma4Unified
from model_specs.families.gpt_oss import GptOss
from model_specs.families.granite import Granite
from model_specs.families.granite_moe import GraniteMoe
from model_specs.families.idefics3 import Idefics3
from model_specs.families.llama import Llama
from model_specs.families.mistral import Mistral
from model_specs.families.mixtral import Mixtral
from model_specs.families.qwen2 import Qwen2
from model_specs.families.qwen3 import Qwen3
from model_specs.families.qwen3_5 import Qwen3_5
from model_specs.families.qwen3_5_moe import Qwen3_5Moe
from model_specs.families.qwen3_moe import Qwen3Moe
from model_specs.families.qwen3_next import Qwen3Next
from model_specs.families.qwen3_vl import Qwen3VL, Qwen3VLMoe

FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "idefics3": Idefics3,
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen3_5,
    "qwen3_5_text": Qwen3_5,
    "qwen3_5_moe": Qwen3_5Moe,
    "qwen3_5_moe_text": Qwen3_5Moe,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VLMoe,
    "smolvlm": Idefics3,
}
