import pytest
from benchlib.settings import GLM
from support.plans import report_of


@pytest.fixture
def plan(capsys):
    return lambda line, model=GLM: report_of(capsys, "plan", line, model)
