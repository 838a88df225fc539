import pytest

from jaxinfer.options.differences import differences


@pytest.mark.parametrize(
    ("there", "here", "expected"),
    [
        ({"v": {"jax": "1", "flax": "2"}}, {"v": {"flax": "2", "jax": "3"}}, ["v.jax ('1' there, '3' here)"]),
        ({"limit": None}, {}, ["limit (None there, unset here)"]),
        ({"top_p": 1}, {"top_p": 1.0}, ["top_p (1 there, 1.0 here)"]),  # their hashes differ
        ({"layers": [{"a": 1, "b": 2}]}, {"layers": ({"b": 2, "a": 1},)}, []),
        ({"ids": [0] * 9 + [1]}, {"ids": [0] * 9}, ["ids[9:] ([1] there, [] here)"]),
        ({"text": "x" * 99 + "a"}, {"text": "x" * 99 + "b"}, ["text[99:] ('a' there, 'b' here)"]),
    ],
)
def test_each_difference_is_named_with_values_that_show_it(there, here, expected):
    assert list(differences(there, here)) == expected
