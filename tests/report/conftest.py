import pytest


@pytest.fixture(autouse=True)
def no_reports():
    """In place of the fixture that spares other tests from drawing them."""
