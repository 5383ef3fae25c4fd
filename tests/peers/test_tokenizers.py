"""Token ids against tokenizers, transformers, sentencepiece, tiktoken and llama.cpp."""

import json
import random
import shutil
import tempfile
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import GPT2Tokenizer
from transformers.integrations.mistral.tokenizer import MistralConverter

import vocabularies
from judges import krun_tokens
from programs import KCONV, PEER_FILES, PEERS, run, run_json
from vocabularies import carrier, mistral

# llama.cpp must agree on these for every vocabulary.
PLAIN = (
    "The quick brown fox can't jump: it's 12345678 km, 3.14 or 1,000.\n\n"
    "你好，世界。漢字とカタカナ、ひらがな 한국어 привет 🙂👩‍👩‍👧 ½ x²\n"
    "def f(x):\n\treturn x ** 2  # a/b//c\r\n\r\nend"
)
WORDS = (
    "an iPhone from McDonald on YouTube: parseHTTPResponse, ÉcoleÉlève, приветМир, ǅungla. "
    "They'RE sure WE'LL go, I'd say; o'clock ’tis 'ſ. "
    "cafe\u0301 naïve a\u0323\u0307 \u212b \u1112\u1161\u11ab 가\u11a7 \u0301x "
    "हिन्दी ภาษาไทยที่ مَرْحَبًا "
    "٠١٢٣٤ １２３ Ⅻ 1a22bb333 𠀀𠀁 。、！？ \U0001fae8! "
    "\x00\x04\x7f\x85\xa0\u180e\u2003\u2028\u3000 \ufeff▁a▁▁b "
)
SPACES = "".join(f"a{' ' * n}b{' ' * n}\n{' ' * n}1" for n in (*range(1, 20), 33, 70)) + "\t \n  "
# Pieces of all three in random order, which puts each kind of character next to each other kind.
SHUFFLED = "".join(
    (PLAIN + WORDS + SPACES[:60])[start : start + length]
    for rng in [random.Random(1)]
    for start, length in ((rng.randrange(480), rng.randrange(1, 5)) for _ in range(3000))
)
HARD = PLAIN + WORDS + SHUFFLED + SPACES
# In SentencePiece, the start of a text and of each part after a special token are cases apart.
STARTS = ["", " ", "a", " a", "  a", "\na", "<s>", "<s>a</s> b<unk>  c <s>\n</s></s> "]


def llama_cpp_tokens(model, text):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(text.encode())
        flags = ["--ids", "--no-bos", "--no-escape", "--log-disable"]
        return json.loads(
            run(PEERS / "bin/llama-tokenize", "-m", model, "-f", file.name, *flags).stdout
        )


def encoder(tokenizer):
    if isinstance(tokenizer, Tokenizer):
        return lambda text: tokenizer.encode(text, add_special_tokens=False).ids
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


def expect_tokens(folder, encode, texts, *noted, pre=None):
    """krun must agree throughout, and llama.cpp too unless the plan has these notes."""
    converted = folder.parent / "converted.gguf"
    report = run_json(KCONV, "quantize", folder, converted, "--force")
    notes = [note for note in report["notes"] if "other tokens" in note]
    assert len(notes) == len(noted), notes
    assert all(words in note for words, note in zip(noted, notes, strict=True)), notes
    if pre:
        key = b"tokenizer.ggml.pre\x08\0\0\0" + len(pre).to_bytes(8, "little") + pre.encode()
        assert key in converted.read_bytes()

    for text in texts:
        for model in (folder, converted):
            assert krun_tokens(model, text) == encode(text), (model, text[:40])
    agrees = all(llama_cpp_tokens(converted, text) == encode(text) for text in texts if text)
    assert agrees == (not noted)
    if noted:
        assert llama_cpp_tokens(converted, PLAIN) == encode(PLAIN)


def saved(tokenizer, folder):
    tokenizer.save(str(carrier(folder, tokenizer.get_vocab_size() + 3) / "tokenizer.json"))
    return folder


def with_specials(tokenizer):
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    return "".join(f"a{text}b {text} {text[:-1]}\n{text}{text}" for text in added[:3] + added[-4:])


def gpt2_splitting(*steps):
    ids, merges, _ = vocabularies.stock_bpe("deepseek-llm", 100000)
    tokenizer = Tokenizer(models.BPE(ids, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False)])
    return tokenizer


def tekken():
    """Nemo's, by transformers' converter, which is quicker over the first third."""
    file = json.loads((PEER_FILES / "mistral/tekken_240911.json").read_bytes())
    file["config"]["default_vocab_size"] = 44000
    file["vocab"] = file["vocab"][:43000]
    names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    file["special_tokens"] = [{"rank": i, "token_str": name} for i, name in enumerate(names)]
    with tempfile.NamedTemporaryFile("w") as copy:
        Path(copy.name).write_text(json.dumps(file))
        return MistralConverter(copy.name).converted()


def deepseek_v3():
    """V3's patterns on Llama 3's tokens, which join much of what those patterns must part."""
    return vocabularies.llama3({}, vocabularies.stock_patterns("DEEPSEEK3_LLM"), False)


BYTE_LEVEL = {
    "gpt-2": (gpt2_splitting,),
    "smollm": (lambda: gpt2_splitting(pre_tokenizers.Digits(True)),),
    "llama-bpe": (lambda: vocabularies.llama3({}),),
    "smaug-bpe": (lambda: vocabularies.llama3({}, ignore_merges=False),),
    "qwen2": (lambda: vocabularies.qwen().backend_tokenizer, "NFC"),
    "tekken": (tekken, "only in ASCII"),
    "deepseek-v3": (deepseek_v3,),
    "deepseek-llm": (vocabularies.deepseek_llm,),
}


@pytest.mark.parametrize("pre", BYTE_LEVEL)
def test_byte_level(pre, tmp_path):
    make, *noted = BYTE_LEVEL[pre]
    tokenizer = make()
    # As a fine-tune would.
    tokenizer.add_special_tokens(["<|pause|>"])
    tokenizer.add_tokens(["<tool>", "kconv file", "细粒度"])
    folder = saved(tokenizer, tmp_path / "model")
    expect_tokens(folder, encoder(tokenizer), [with_specials(tokenizer) + HARD], *noted, pre=pre)


def test_kimi(kimi_files, tmp_path):
    folder = carrier(tmp_path / "model", 163840)
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copyfile(kimi_files / "kimi-k3" / name, folder / name)
    encoding = vocabularies.kimi(folder)
    texts = ["a[EOS]b <|open|>" + HARD]
    expect_tokens(folder, lambda text: encoding.encode(text, allowed_special="all"), texts, "case")


def test_vocab_and_merges(gpt2, tmp_path):
    folder = carrier(tmp_path / "model", 50260)
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(gpt2 / name, folder / name)
    (folder / "added_tokens.json").write_text('{"<tool>": 50258, "[SEP]": 50257}')
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    encode = encoder(GPT2Tokenizer.from_pretrained(folder))
    expect_tokens(folder, encode, ["a<|endoftext|>b [SEP]<tool>" + HARD], pre="gpt-2")


@pytest.mark.parametrize("name", ["deepseek-llm", "llama-bpe", "llama-spm", "qwen2"])
def test_ggufs_of_the_stock_converter(name):
    """llama.cpp keeps the ids that each model's own tokenizer gave for these texts."""
    path = vocabularies.stock_gguf(name)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().split("\n")[:-1]
    assert len(texts) == len(lines) > 40
    ends = {"deepseek-llm": 100001, "llama-bpe": 128001, "llama-spm": 2, "qwen2": 151643}
    end = vocabularies.stock_strings(name, "tokens")[ends[name]]
    expected = [int(word) for line in lines for word in [*line.split(), ends[name]]]
    assert krun_tokens(path, "".join(text + end for text in texts)) == expected


@pytest.mark.parametrize("name", ["tokenizer.model.v1", vocabularies.MISTRAL_V3])
def test_tokenizer_model(name, tmp_path):
    folder = mistral(tmp_path / "model", name)
    pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
    expect_tokens(folder, pieces.encode, [*STARTS[:6], HARD])


def test_tokenizer_model_with_added_tokens(tmp_path):
    added = {"32000": {"content": "<|im_end|>", "special": True}}
    added["32002"] = {"content": "<cut>", "lstrip": True, "rstrip": True}
    folder = mistral(tmp_path / "model", legacy=False, added_tokens_decoder=added)
    (folder / "added_tokens.json").write_text('{"<tool>": 32001, "</s>": 2}')
    tokenizer = vocabularies.from_pieces(folder, legacy=False)
    cut = AddedToken("<cut>", lstrip=True, rstrip=True)
    tokenizer.add_tokens([AddedToken("<|im_end|>", special=True), "<tool>", cut])
    texts = [*STARTS, "a<|im_end|>b <tool> c \n<cut>\u3000 d" + WORDS]
    expect_tokens(folder, encoder(tokenizer), texts, "after each special", "lstrip", "rstrip")


@pytest.fixture(scope="module")
def mistral_json(tmp_path_factory):
    folder = mistral(tmp_path_factory.mktemp("mistral") / "model")
    return vocabularies.from_pieces(folder).backend_tokenizer.to_str()


def in_form(mistral_json, form):
    tokenizer = Tokenizer.from_str(mistral_json)
    tokenizer.pre_tokenizer = None
    if form == "normalizers":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
            "▁", form.removesuffix(", split"), "split" in form
        )
    return tokenizer


@pytest.mark.parametrize(
    ("form", "noted"),
    [
        ("normalizers", []),
        ("first", ["after each special"]),
        ("always, split", ["even where", "at each space"]),
        ("never", []),
    ],
)
def test_tokenizer_json_with_byte_fallback(form, noted, mistral_json, tmp_path):
    tokenizer = in_form(mistral_json, form)
    folder = saved(tokenizer, tmp_path / "model")
    expect_tokens(folder, encoder(tokenizer), [*STARTS, HARD], *noted)


def test_rules_of_added_tokens_beside_a_tokenizer_model(mistral_json, tmp_path):
    tokenizer = in_form(mistral_json, "normalizers")
    single = AddedToken("zq", single_word=True, normalized=False)
    tokenizer.add_tokens([AddedToken(text, normalized=True) for text in ("<tool>", "ing")])
    tokenizer.add_tokens([single])
    folder = saved(tokenizer, tmp_path / "model")
    shutil.copyfile(PEER_FILES / "mistral/tokenizer.model.v1", folder / "tokenizer.model")
    texts = ["<tool>a <tool> b<tool></s><tool> ing singing zq, ézq zq_ zq1 (zq)" + WORDS]
    expect_tokens(folder, encoder(tokenizer), texts, "single_word", "normalized")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "unigram"}, "unigram"),
        ({"normalization_rule_name": "nmt_nfkc"}, "precompiled_charsmap"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"treat_whitespace_as_suffix": True}, "treat_whitespace_as_suffix"),
        ({"byte_fallback": False}, "byte_fallback"),
    ],
)
def test_what_llama_cpp_cannot_follow_is_refused(options, cause, tmp_path):
    folder = carrier(tmp_path / "model", 512)
    usual = {"model_type": "bpe", "normalization_rule_name": "identity", "byte_fallback": True}
    usual |= {"remove_extra_whitespaces": False, "vocab_size": 400, "hard_vocab_limit": False}
    with open(folder / "tokenizer.model", "wb") as file:
        lines = iter(PLAIN.splitlines())
        SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **usual | options)
    assert cause in run(KCONV, "quantize", folder, tmp_path / "a.gguf", status=3).stderr
