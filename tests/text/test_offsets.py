from array import array

import pytest

from jaxinfer import SamplingParams
from jaxinfer.engine.request import Asked, Request
from jaxinfer.instance.jobs import Job
from jaxinfer.serve.offsets import prompt_offsets


@pytest.mark.parametrize("text", ["ab b é", None], ids=["as text", "as ids"])
def test_a_space_that_the_tokenizer_adds_takes_no_room(sentencepiece, text):
    ids = sentencepiece.encode("ab b é")  # ▁ab, ▁b, ▁ and two bytes
    request = Request(Asked(len(ids), 99, SamplingParams(), tokenizer=sentencepiece), array("i", ids))
    assert prompt_offsets(Job([request], text or ids), add_special_tokens=True) == [0, 2, 4, 5, 5]
