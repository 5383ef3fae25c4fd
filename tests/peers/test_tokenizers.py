"""Token ids against tokenizers, transformers, sentencepiece, tiktoken and llama.cpp."""

import base64
import json
import random
import re
import shutil
import tempfile
from itertools import zip_longest
from pathlib import Path

import gguf
import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import GPT2Tokenizer, PreTrainedTokenizerFast
from transformers.integrations.mistral.tokenizer import MistralConverter

import vocabularies
from judges import krun_tokens
from programs import KCONV, KRUN, PEER_FILES, PEERS, run, run_json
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


def llama_cpp_tokens(model, text, bos=False):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(text.encode())
        flags = ["--ids", "--no-escape", "--log-disable", *([] if bos else ["--no-bos"])]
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
    # None of its own tokens shows where llama.cpp mistakes the case of a letter.
    file["vocab"][-1]["token_bytes"] = base64.b64encode("ÃO".encode()).decode()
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
    text = with_specials(tokenizer) + "\nÃO\n" + HARD
    expect_tokens(folder, encoder(tokenizer), [text], *noted, pre=pre)


@pytest.mark.parametrize(
    ("added", "text", "noted"),
    [
        (["Ġkconv"], "Run kconv now", "the word that it spells"),
        (["研究", "研究生", "生命科学"], "研究生命科学", "that overlap"),
    ],
)
def test_added_tokens_that_llama_cpp_finds_otherwise(added, text, noted, tmp_path):
    tokenizer = vocabularies.llama3({})
    tokenizer.add_tokens(added)
    expect_tokens(saved(tokenizer, tmp_path / "model"), encoder(tokenizer), [text], noted)


def test_an_ordinary_token_that_is_also_added_prints_as_its_word(tmp_path):
    tokenizer = vocabularies.llama3({})
    tokenizer.add_tokens(["Ġthe", "Ã©"])
    text = "in the café é"
    expect_tokens(saved(tokenizer, tmp_path / "model"), encoder(tokenizer), [text])
    converted = tmp_path / "converted.gguf"
    pieces = run(PEERS / "bin/llama-tokenize", "-m", converted, "-p", text, "--log-disable")
    assert "' the'" in pieces.stdout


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


STOCK = "command-r deepseek-coder deepseek-llm falcon gpt-2 llama-bpe llama-spm mpt phi-3 qwen2"


@pytest.mark.parametrize("name", [*STOCK.split(), "qwen35", "refact", "starcoder"])
def test_ggufs_of_the_stock_converter(name):
    """llama.cpp keeps the ids that each model's own tokenizer gave for these texts."""
    path = vocabularies.stock_gguf(name)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().split("\n")[:-1]
    assert len(texts) == len(lines) > 40
    end_id = vocabularies.stock_count(name, "eos_token_id")
    end = vocabularies.stock_strings(name, "tokens")[end_id]
    expected = [int(word) for line in lines for word in [*line.split(), end_id]]
    assert krun_tokens(path, "".join(text + end for text in texts)) == expected


NEED_ANOTHER_KIND = (
    "domyn-small gemma4 granite-embed-multi-311m mmbert nemotron-3.5-embed sarvam-moe soprano "
    "whitespace"
)
DIFFER_ON_RARE_TEXT = (
    "deepseek-coder deepseek-r1-qwen flint gpt-4o granite-embed-multi-97m inkling2 kanana2 llama4 "
    "minimax-m2 pixtral qwen2 talkie tekken tekken-num3 youtu"
)
# llama.cpp approximates these, so they get a gentler text, less what the pattern matches.
APPROXIMATED = {"cohere2moe": "  +1", "tiny_aya": "  +1", "deepseek-llm": r"(?<=\d)\d"}
APPROXIMATED |= {"falcon3": "[^A-Za-z ]|whole", "kimi-k2": "whole"}
APPROXIMATED |= dict.fromkeys(DIFFER_ON_RARE_TEXT.split(), "^$")
GENTLE = PLAIN + SPACES.replace("1a", "1 a") + "\nwhole\n<sentinel:12> IMGIMGZ\n"
ROUGH = GENTLE + (WORDS + SHUFFLED[:2500]).replace("ſ", "s").replace("\U0001fae8", "")


@pytest.fixture(scope="module")
def telltale():
    """Tokens and merges learnt from the texts unsplit, so that a cut elsewhere gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=9000, initial_alphabet=alphabet, show_progress=False)
    text = ROUGH.replace("whole", "")
    scraps = [text[start : start + size] for size in (2, 3, 5) for start in range(len(text))]
    tokenizer.train_from_iterator(scraps, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    # Only ignore_merges finds this word.
    return [*model["vocab"], "whole", "<s>"], [" ".join(pair) for pair in model["merges"]]


def write_model(path, pre, tokens, merges):
    """A Llama of zeros, with no key that says whether a BOS is added."""
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": 1, "context_length": 64, "attention.head_count": 1}
    for key, size in (sizes | {"embedding_length": 32, "feed_forward_length": 32}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([1] * (len(tokens) - 1) + [3])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(len(tokens) - 1)
    shapes = {"token_embd": (len(tokens), 32)}
    shapes |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], 32)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = (32, 32)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_every_name_that_llama_cpp_knows(telltale, tmp_path):
    source = (PEER_FILES / "src/llama-vocab.cpp").read_text()
    names = sorted(set(re.findall(r'tokenizer_pre == "(.+?)"', source)))
    assert len(names) > 100
    write_model(tmp_path / "template.gguf", "?" * 64, *telltale)
    template, model = (tmp_path / "template.gguf").read_bytes(), tmp_path / "model.gguf"
    wrong = {}
    for name in names:
        model.write_bytes(vocabularies.with_pre_tokenizer(template, name))
        if name in NEED_ANOTHER_KIND.split():
            assert name in run(KRUN, "tokenize", "-m", model, "-p", "a", status=3).stderr
            continue
        text = re.sub(APPROXIMATED[name], "", GENTLE) if name in APPROXIMATED else ROUGH
        start = run_json(KRUN, "-m", model, "-p", "a", "-n", 1, "-t", 1)["prompt_ids"][:-1]
        ours, theirs = start + krun_tokens(model, text), llama_cpp_tokens(model, text, bos=True)
        if ours != theirs:
            at = next(i for i, pair in enumerate(zip_longest(ours, theirs)) if pair[0] != pair[1])
            wrong[name] = [[telltale[0][i] for i in ids[at : at + 4]] for ids in (ours, theirs)]
    assert not wrong, str(wrong)


def falcon3_steps():
    punctuation = pre_tokenizers.Punctuation("contiguous")
    digits = pre_tokenizers.Digits(True)
    return pre_tokenizers.Sequence([punctuation, pre_tokenizers.ByteLevel(False), digits])


def youtu_steps():
    scripts, words = vocabularies.stock_patterns("YOUTU")
    scripts = r"\p{Hangul}+|" + scripts.split("|", 1)[1]
    words = re.sub(r"\(\?:'.*?\)", "(?i:'s|'t|'re|'ve|'m|'ll|'d)", words)
    return vocabularies.byte_level(models.BPE(), [scripts, words]).pre_tokenizer


@pytest.mark.parametrize("pre", ["falcon3", "youtu"])
def test_steps_that_llama_cpp_rewrites(pre, telltale, tmp_path):
    """The checkpoint and any tool's GGUF are split as the model's own file says."""
    tokens, merges = telltale
    ids = {token: i for i, token in enumerate(tokens[:-1])}
    pairs = [tuple(merge.split(" ")) for merge in merges]
    tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=pre == "youtu"))
    tokenizer.pre_tokenizer = {"falcon3": falcon3_steps, "youtu": youtu_steps}[pre]()
    folder = saved(tokenizer, tmp_path / "model")
    report = run_json(KCONV, "quantize", folder, tmp_path / "ours.gguf")
    assert any("other tokens" in note for note in report["notes"])
    write_model(tmp_path / "theirs.gguf", pre, *telltale)
    for model in (folder, tmp_path / "ours.gguf", tmp_path / "theirs.gguf"):
        assert krun_tokens(model, ROUGH) == encoder(tokenizer)(ROUGH), model


def test_settings_as_transformers_takes_them(tmp_path):
    tokenizer = vocabularies.small_bpe()
    tokenizer.add_special_tokens(["<a>", "<b>"])
    first, last = ((text, tokenizer.token_to_id(text)) for text in ("<a>", "<b>"))
    tokenizer.post_processor = processors.RobertaProcessing(last, first)
    folder = carrier(tmp_path / "model", 320)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": False}
    settings |= {
        "eos_token": "<a>",
        "image_token": "<image>",
        "extra_special_tokens": ["<z>", "ab"],
    }
    files = {
        "tokenizer_config": settings,
        "special_tokens_map": {"pad_token": {"content": "<gap>", "lstrip": True}},
        "added_tokens": {"<old>": last[1], "<new>": last[1] + 1},
    }
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    text = "cabc <old><new> <gap><z><image> abc"
    expected = PreTrainedTokenizerFast.from_pretrained(folder).encode(text)
    assert run_json(KRUN, "-m", folder, "-p", text, "-n", 1)["prompt_ids"] == expected


USER_DEFINED = "[REFERENCE_DOC_1]a [REFERENCE_DOC_12] b[REFERENCE_DOC_1]"


@pytest.mark.parametrize(
    ("name", "noted"), [("tokenizer.model.v1", []), (vocabularies.MISTRAL_V3, ["user-defined"])]
)
def test_tokenizer_model(name, noted, tmp_path):
    folder = mistral(tmp_path / "model", name)
    pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
    expect_tokens(folder, pieces.encode, [*STARTS[:6], USER_DEFINED + HARD], *noted)


def with_trained_pieces(folder, **options):
    """A checkpoint with a small tokenizer.model, by default of Llama 2's kind."""
    usual = {"model_type": "bpe", "normalization_rule_name": "identity", "byte_fallback": True}
    usual |= {"remove_extra_whitespaces": False, "vocab_size": 400, "hard_vocab_limit": False}
    with open(carrier(folder, 512) / "tokenizer.model", "wb") as file:
        lines = iter(PLAIN.splitlines())
        SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **usual | options)
    return folder


def test_tokenizer_model_that_transformers_saved_again(tmp_path):
    folder = with_trained_pieces(tmp_path / "model", user_defined_symbols=["[u|v]", "▁w▁"])
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<tool>"])
    (folder / "tokenizer.model").unlink()
    tokenizer.save_pretrained(folder)
    texts = [STARTS[-1], " <tool>a <tool> b[u|v]c w d</s>[u|v] " + WORDS]
    expect_tokens(folder, encoder(tokenizer), texts, "user-defined", "normalized")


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


@pytest.mark.parametrize("form", ["normalizers", "never"])
def test_added_token_with_a_mark_for_a_space(form, mistral_json, tmp_path):
    tokenizer = in_form(mistral_json, form)
    tokenizer.add_tokens([AddedToken("▁zq", normalized=form == "never")])
    folder = saved(tokenizer, tmp_path / "model")
    expect_tokens(folder, encoder(tokenizer), ["a zq b zqx c▁zq d"], "joins pieces")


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
    folder = with_trained_pieces(tmp_path / "model", **options)
    assert cause in run(KCONV, "quantize", folder, tmp_path / "a.gguf", status=3).stderr
