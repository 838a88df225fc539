"""Turns an item and the command's flags into a job, or into the reason why there is none."""

from __future__ import annotations

import json
import reprlib
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxinfer.batch.input_file import Item
from jaxinfer.instance.jobs import Job, derive_seed
from jaxinfer.options.values import as_text, as_token_ids
from jaxinfer.replicas.adapters import SharedAdapters
from jaxinfer.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxinfer.instance.instance import Instance
    from jaxinfer.lora import Adapter

DEFAULT_MAX_TOKENS = 256  # SamplingParams' 16 is too short for an answer
NOT_FINITE = "The model's values stopped being finite. Check its weights, or try --dtype float32."
ENLARGE_POOL = "Enlarge it with --gpu-memory-utilization or --num-gpu-blocks-override."
UNNAMED = ""  # the adapter that --lora gives by its path
UNNAMED_LABEL = "--lora"  # what messages call it
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")


class Task(NamedTuple):
    index_in_file: int
    item: Item
    id: Any
    outcome: Job | str  # the job, or the error


@dataclass(frozen=True)
class Settings:
    """The flags that shape requests."""

    sampling: dict[str, Any]  # only those that were given
    chat: bool
    seed: int
    routed_experts: bool = False
    adapters: SharedAdapters = SharedAdapters()  # by their names
    lora: str | None = None  # the name of the one for items that choose none

    def stored(self) -> dict[str, Any]:
        """As a result file describes them. Those that came later appear only where they are used."""
        later = {
            "enable_return_routed_experts": self.routed_experts,
            "lora": self.lora is not None and self._digest(self.lora),
            "lora_modules": {name: self._digest(name) for name in self.adapters.digests if name != UNNAMED},
        }
        used = {name: value for name, value in later.items() if value}
        return {"sampling": self.sampling, "chat": self.chat, "seed": self.seed} | used

    def adapter_name(self, fields: dict[str, Any]) -> str | None:
        """An item's. None stands for the base model."""
        if (name := fields.get("lora")) is None:
            return self.lora
        if name is False:
            return None
        if not (isinstance(name, str) and name != UNNAMED and name in self.adapters.digests):
            raise ValueError(
                f"lora is {reprlib.repr(name)}, which names no adapter. "
                "Give a NAME of --lora-modules NAME=PATH, or false for the base model."
            )
        return name

    def adapter_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """What an item's record says of its adapter. No path is in it, so a moved folder changes no byte."""
        name = self.adapter_name(fields)
        return {} if name is None else {"lora": name or None, "lora_digest": self._digest(name)}

    def adapter(self, instance: Instance, name: str | None) -> Adapter | None:
        return None if name is None else self.adapters.fitted(instance, name, name or UNNAMED_LABEL)

    def _digest(self, name: str) -> str:
        return self.adapters.digests[name][:16]

    def task(self, instance: Instance, index: int, item: Item) -> Task:
        item_id = None
        try:
            item_id = _checked_id(item.fields.get("id"))
            return Task(index, item, item_id, item.problem or self.job(instance, index, item.fields))
        except ValueError as error:
            return Task(index, item, item_id, str(error))

    def job(self, instance: Instance, index: int, fields: dict[str, Any]) -> Job:
        # Exported tables fill their gaps with null. For max_tokens it has a meaning of its own.
        own = {key: value for key, value in fields.items() if value is not None or key == "max_tokens"}
        own.pop("id", None)
        own.pop("lora", None)
        prompts = {key: own.pop(key) for key in _PROMPT_KEYS if key in own}
        if len(prompts) != 1:
            raise ValueError(
                f"This item has {' and '.join(prompts) or 'no prompt'}. "
                'Give exactly one of "prompt", "prompt_token_ids" and "messages".'
            )
        own = {key: _whole(value) for key, value in own.items()}
        defaults = {"max_tokens": DEFAULT_MAX_TOKENS, **instance.description.sampling_defaults}
        params = SamplingParams(**defaults | self.sampling | own).checked()
        if params.seed is None:
            # The engine would count submissions, which a resumed run starts again.
            params.seed = derive_seed(self.seed, index)

        adapter = self.adapter(instance, self.adapter_name(fields))
        generation = partial(instance.intake.generation, params=params, adapter=adapter)
        ((key, prompt),) = prompts.items()
        if key == "prompt_token_ids":
            return generation(as_token_ids(key, prompt))
        if key == "prompt":
            text = as_text(key, prompt)
            if not (self.chat and text):
                return generation(text)
            prompt = [{"role": "user", "content": text}]
        rendered = instance.description.require_tokenizer("A chat").render_chat(prompt)
        return generation(rendered, add_special_tokens=False)


def _whole(value: Any) -> Any:
    """A table's column of integers is exported as 16.0 once it has a gap. From 2**53 on, digits are lost."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _checked_id(item_id: Any) -> Any:
    try:
        json.dumps(item_id, allow_nan=False)
    except ValueError:
        raise ValueError("The id is NaN or infinite. Use a string or an integer.") from None
    return item_id
