"""krun serve under OpenAI's own client, and its replies and sampling against other programs."""

import ctypes
from collections import Counter

import numpy as np
import openai
import pytest
import torch
from transformers import AutoTokenizer

import synthetic
from judges import krun_logits, llama_cpp_text, load_whole, quantize
from programs import KRUN, PEERS, run
from serving import serve

# The client warns of each use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def client(smollm):
    with serve(smollm, "-c", 256) as client:
        yield client


def checked(answer):
    """The client itself accepts almost any shape."""
    type(answer).model_validate(answer.to_dict())
    return answer


def test_the_model_is_listed(client):
    (model,) = map(checked, client.models.list())
    assert model.id == client.models.retrieve(model.id).id == "SmolLM2-135M-Instruct"


def test_a_conversation_goes_as_in_transformers(client, smollm):
    tokenizer, model = AutoTokenizer.from_pretrained(smollm), load_whole(smollm)
    messages, held = list(QUESTION), None
    for _ in range(2):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[0]
        answer = checked(client.chat.completions.create(model="any", messages=messages))
        (choice,) = answer.choices
        assert choice.message.content == tokenizer.decode(ids[len(prompt) : -1])
        assert choice.finish_reason == "stop"
        assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (len(prompt), len(ids))
        assert held in (None, answer.usage.prompt_tokens_details.cached_tokens)
        held = len(ids) - 1
        messages += [choice.message.model_dump(), {"role": "user", "content": "And of Spain?"}]


def test_a_chat_streams(client):
    options = {"model": "any", "messages": QUESTION, "max_completion_tokens": 4, "seed": -5}
    options |= {"temperature": 1.5, "top_p": 0.95, "extra_body": {"top_k": 20, "min_p": 0.01}}
    whole = client.chat.completions.create(**options)
    *chunks, last = map(
        checked,
        client.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        ),
    )
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    assert (last.choices, last.usage.completion_tokens) == ([], 4)
    with client.chat.completions.stream(
        **options | {"max_completion_tokens": 9, "stop": " "}
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert choice.message.content == whole.choices[0].message.content.split(" ")[0]


def test_a_text_is_completed(client):
    options = {"model": "any", "prompt": "Monday, Tuesday, Wednesday,", "stop": ["Friday"]}
    (choice,) = checked(client.completions.create(**options)).choices
    assert (choice.text, choice.finish_reason) == (" Thursday, ", "stop")
    chunks = client.completions.create(**options, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_refusals_are_the_clients_own_errors(client):
    tool = {"type": "function", "function": {"name": "f"}}
    long = [{"role": "user", "content": "word " * 300}]
    for field, value in {"n": 2, "tools": [tool], "messages": long}.items():
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat.completions.create(**{"model": "any", "messages": QUESTION, field: value})
        assert caught.value.param == field
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model="any", input="text")
    with pytest.raises(openai.APIStatusError, match="413"):
        client.completions.create(model="any", prompt="a" * 10_000_000)


def test_penalties_give_llama_cpps_text(gpt2, tmp_path):
    model, prompt = quantize(gpt2, tmp_path / "gpt2.gguf", "F32"), "The cat sat on the mat. The cat"
    texts = {run(KRUN, "-m", model, "-p", prompt, "-n", 16).stdout.strip()}
    for flags in (
        ["--repeat-penalty", 1.3, "--repeat-last-n", 20],
        ["--presence-penalty", 0.3, "--frequency-penalty", -0.8],
    ):
        ours = run(KRUN, "-m", model, "-p", prompt, "-n", 16, *flags).stdout.strip()
        assert ours == llama_cpp_text(model, prompt, 16, *flags).strip()
        texts.add(ours)
    assert len(texts) == 3


class Candidates(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    ]


def llama_cpp_probabilities(logits, top_k, top_p, min_p, temperature):
    """From its samplers, in the order of its default chain."""
    library = ctypes.CDLL(PEERS / "lib/libllama.so")
    data = np.zeros(len(logits), [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    data["id"], data["logit"] = range(len(logits)), logits
    candidates = Candidates(data.ctypes.data, len(data), -1, False)
    for name, *arguments in (
        ("top_k", top_k),
        ("top_p", ctypes.c_float(top_p), ctypes.c_size_t(0)),
        ("min_p", ctypes.c_float(min_p), ctypes.c_size_t(0)),
        ("temp", ctypes.c_float(temperature)),
        ("dist", 0),
    ):
        make = getattr(library, f"llama_sampler_init_{name}")
        make.restype = ctypes.c_void_p
        library.llama_sampler_apply(ctypes.c_void_p(make(*arguments)), ctypes.byref(candidates))
    return {int(row["id"]): float(row["p"]) for row in data[: candidates.size]}


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 12, "top_p": 0.9, "min_p": 0, "temperature": 0.9},
        {"top_k": 0, "top_p": 0.7, "min_p": 0, "temperature": 3},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.05, "temperature": 2},
    ],
)
def test_tokens_are_drawn_as_llama_cpp_draws_them(options):
    model, prompt, draws = synthetic.DATA / "kimi-k2", [410], 400
    expected = llama_cpp_probabilities(krun_logits(model, prompt)[-1], **options)
    request = {"model": "any", "prompt": prompt, "max_tokens": 1}
    request["extra_body"] = options | {"return_token_ids": True}
    with serve(model) as client:
        answers = (client.completions.create(**request, seed=seed) for seed in range(draws))
        counts = Counter(token for answer in answers for token in answer.choices[0].token_ids)
    assert len(expected) > 2 and counts.keys() == expected.keys()
    for token, p in expected.items():
        assert abs(counts[token] - draws * p) < 4 * np.sqrt(draws * p * (1 - p))
