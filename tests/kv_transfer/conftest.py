import pytest

from tests.kv_transfer.peers import Receiver, SourceProcess


@pytest.fixture(scope="module")
def source():
    process = SourceProcess()
    yield process
    process.kill()


@pytest.fixture
def doomed():
    """A source process for one test to kill or stop."""
    process = SourceProcess()
    yield process
    process.kill()


@pytest.fixture
def receiver():
    made = []

    def make(*arguments):
        made.append(Receiver(*arguments))
        return made[-1]

    yield make
    for each in made:
        each.close()
