import os
from pathlib import Path

import pytest

import answers
from programs import download


def pytest_addoption(parser):
    parser.addoption("--refresh", action="store_true", help="ask the peers again")


def pytest_configure(config):
    answers.refresh = config.getoption("refresh")
    if not hasattr(config, "workerinput"):
        answers.forget_unused()


@pytest.fixture(scope="session")
def gpt2():
    return download("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm():
    try:
        return download("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as error:
        pytest.skip(f"the hub does not serve SmolLM2: {error}")


@pytest.fixture(params=["gpt2", "smollm"])
def real_model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def kimi_files():
    """Moonshot's own configs and vocabulary, which are not ours to bundle."""
    default = Path(__file__).resolve().parents[3] / "shared/fixtures"
    folder = Path(os.environ.get("KCONV_FIXTURES", default))
    if not (folder / "kimi-k3/tiktoken.model").exists():
        pytest.skip(
            "set KCONV_FIXTURES to a folder with kimi-k2/ and kimi-k3/ configs and vocabulary"
        )
    return folder
