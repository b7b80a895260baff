"""The models whose tokens meet only in attention, and whose masks go to it untouched.

For these a mask is enough to keep packed samples apart. A model that is not listed is still right, at the
price of a pass for each length of sample. Add one only if the sweep over all models passes with it.
"""

from __future__ import annotations

_FOLDERS = """
    afmoe albert apertus arcee bert bitnet camembert codegen cohere cohere2 cohere2_moe cwm deepseek_v2
    deepseek_v3 diffllama distilbert dots1 electra ernie ernie4_5 ernie4_5_moe eurobert exaone4 exaone_moe
    flex_olmo flint gemma gemma2 gemma3 glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss
    gptj granite granite_swa granitemoe granitemoe_swa granitemoeshared gte helium hunyuan_v1_dense
    hunyuan_v1_moe hy_v3 hyperclovax jais2 jetmoe jina_embeddings_v3 llama mellum mimo_v2_flash minicpm3
    minimax_m2 ministral ministral3 mistral mixtral modernbert modernbert_decoder nanochat nemotron olmo
    olmo2 olmo3 olmoe persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe roberta seed_oss smollm3
    solar_open stablelm starcoder2 vaultgemma xlm_roberta youtu
"""
PLAIN_MODULES = tuple(f"transformers.models.{folder}.modeling_{folder}" for folder in _FOLDERS.split())
# These number their tokens from the padding id, so position ids cannot be made up for them.
NOT_FROM_ZERO = ("camembert", "jina_embeddings_v3", "roberta", "xlm-roberta")
# On releases without the attention interface, these hand their position ids to flash attention.
FLASH_READS_POSITIONS = ("gemma", "llama", "mistral", "mixtral", "olmo", "phi", "phi3", "qwen2", "starcoder2")
