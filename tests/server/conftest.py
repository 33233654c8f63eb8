import openai
import pytest


@pytest.fixture
def ai(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key=served.key("ann")) as ai:
        yield ai


@pytest.fixture
def working(sandbox):
    with sandbox.working():
        yield
