"""A user's script. Its text is run in `__main__`, whose classes dill and cloudpickle store by value."""

from typing import Any

import transformers


class Tempered(transformers.PreTrainedModel):  # type: ignore[misc]
    config_class = transformers.PretrainedConfig

    def __init__(self, inner: Any) -> None:
        super().__init__(transformers.PretrainedConfig())
        self.inner = inner

    def forward(self, input_ids: Any, attention_mask: Any = None) -> Any:
        return (self.inner(input_ids, attention_mask=attention_mask)[0] / 2,)
