import pytest
from browsing import browser, crowd, demo, night, page  # noqa: F401
from harness import Node, VictoriaMetrics


@pytest.fixture
def node():
    with Node() as made:
        yield made
        print(made.log()[-3000:])


@pytest.fixture
def victoria_metrics():
    with VictoriaMetrics() as made:
        yield made
