"""The models whose tokens meet only in attention, and whose masks go to it untouched.

For these a mask is enough to keep packed samples apart. A model that is not listed is still right, at the
price of a pass for each length of sample. Add one only if the sweep over all models passes with it.
"""

from __future__ import annotations

_FOLDERS = """
    apertus arcee bert bitnet cohere cohere2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 gemma gemma2 gemma3 glm glm4
    glm4_moe gpt2 gpt_neox gpt_oss granite granitemoe helium llama ministral mistral mixtral modernbert olmo olmo2
    olmo3 phi phi3 qwen2 qwen3 qwen3_moe seed_oss smollm3 starcoder2 vaultgemma
"""
PLAIN_MODULES = tuple(f"transformers.models.{folder}.modeling_{folder}" for folder in _FOLDERS.split())
