import pytest


@pytest.fixture(autouse=True)
def every_test_ends_its_processes(no_process_is_left):
    pass
