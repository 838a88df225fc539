"""Page tables in which sequences share prefixes."""

import itertools
import random

import numpy as np


def tree_of(prefixes, lengths, page_size):
    """Each sequence's pages. A prefix is (its length, its sequences), and longer ones come later."""
    unused = itertools.count()
    pages = [[next(unused) for _ in range(length // page_size + 1)] for length in lengths]
    for length, sequences in prefixes:
        for sequence in sequences:
            pages[sequence][: length // page_size] = pages[sequences[0]][: length // page_size]
    return pages


def random_tree(seed, sequences, page_size, longest_branch=1500):
    """Each sequence's pages and length, in a random order."""
    rng, prefixes, lengths = random.Random(seed), [], [0] * sequences

    def branch(members, length):
        length += rng.choice([0, 128, 512, rng.randrange(longest_branch)])
        prefixes.append((length, members))
        if len(members) == 1 or rng.random() < 0.25:
            for member in members:
                lengths[member] = length + rng.choice([0, 1, rng.randrange(700)])
            return
        cuts = sorted(rng.sample(range(1, len(members)), rng.randint(1, min(3, len(members) - 1))))
        for start, end in itertools.pairwise([0, *cuts, len(members)]):
            branch(members[start:end], length)

    branch(rng.sample(range(sequences), sequences), 0)
    return tree_of(prefixes, lengths, page_size), lengths


def as_table(pages):
    """With the pages renumbered from 0, and as wide as whole blocks of keys need."""
    width = max(map(len, pages)) + 16
    table = np.array([own + own[:1] * (width - len(own)) for own in pages])
    return np.unique(table, return_inverse=True)[1].reshape(table.shape).astype(np.int32)
