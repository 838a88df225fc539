import pytest

from tests.parallel.scenario import results, sharded_llm


@pytest.fixture(scope="session")
def one_device(tiny_model):
    llm = sharded_llm(tiny_model)
    return llm, results(llm)
