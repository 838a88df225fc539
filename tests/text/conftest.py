import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from jaxinfer.text.tokenizer import Tokenizer
from tests.support.tiny import byte_tokenizer

SPECIAL = ["<unk>", "<s>", "</s>"]


def numbered(tokens):
    return {token: i for i, token in enumerate(tokens)}


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Saves a transformers or tokenizers tokenizer to a new folder, and loads that."""

    def load(source):
        if isinstance(source, tokenizers.Tokenizer):
            source.add_special_tokens(SPECIAL)
            source = PreTrainedTokenizerFast(tokenizer_object=source, bos_token="<s>", eos_token="</s>")
        folder = tmp_path_factory.mktemp("tokenizer")
        source.save_pretrained(folder)
        return Tokenizer(folder)

    return load


@pytest.fixture(scope="session")
def byte_level(load):
    return load(byte_tokenizer())


@pytest.fixture(scope="session")
def merged_bytes(load):
    """Byte-level, with tokens of several letters, and tokens that straddle characters."""
    # "Ã©" spells the bytes of "é", and "Ġ" a space.
    merges = [("©", "Ã"), (".", "Ã"), ("a", "b"), ("ab", "c"), ("abc", "d"), ("Ġ", "ab")]
    vocab = numbered(sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges])
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return load(backend)


@pytest.fixture(scope="session")
def sentencepiece(load):
    """Llama 2's kind: spaces belong to words, the first is stripped, and rare characters become bytes."""
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b")]
    pieces = ["▁", "a", "b", "\ufffd", *(a + b for a, b in merges)]
    vocab = numbered([*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return load(backend)


@pytest.fixture(scope="session")
def word_level(load):
    backend = tokenizers.Tokenizer(models.WordLevel(numbered([*SPECIAL, "a", "b", "ab", "é"]), "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return load(backend)


@pytest.fixture(params=["byte_level", "merged_bytes", "sentencepiece", "word_level"])
def any_tokenizer(request):
    return request.getfixturevalue(request.param)
