import enum
import json
from pathlib import Path

import msgspec
import numpy as np
import pytest

from rankwatch.safety.scrub import MAX_TEXT_CHARS, MAX_VALUES, scrub, scrub_text

SECRET = "Zq7hunter2Zq7"


@pytest.mark.parametrize(
    "text",
    [
        f"https://me:{SECRET}@git.example.com/a.git",
        f"https://{SECRET}@git.example.com/a.git",
        f"s3://id:ab/{SECRET}@bucket/path",
        f"postgres://me:p@{SECRET}@db/x",
        f"https://example.com/a?sig={SECRET}&b=1",
        f"https://example.com/a?x=1&X-Amz-Security-Token={SECRET}",
        f"train.py --hf-token {SECRET} --lr 1",
        f"train.py --api_key={SECRET}",
        f"train.py --comet-key {SECRET} --smtp_pass {SECRET}",
        f"['--password', '{SECRET}']",
        f"export WANDB_API_KEY='two {SECRET}'",
        f'{{"clientSecret": "a \\" {SECRET}"}}',
        f'os.environ["HF_TOKEN"] = "{SECRET}"',
        f"Authorization: Basic {SECRET}",
        f"OTEL_EXPORTER_OTLP_HEADERS=a=b,x-team={SECRET}",
        f"note: DB_PASS={SECRET}",
        f"opts=logger.token={SECRET}",
        f"sent Bearer {SECRET}",
        f"got hf_{SECRET * 3} back",
        f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_text_loses_its_secret(text):
    """Each way of writing a secret is recognised, and scrubbing twice changes nothing more."""
    assert SECRET not in scrub_text(text)
    assert scrub_text(scrub_text(text)) == scrub_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "tokens_per_second=5 max_tokens=7 tokenizer=gpt2 eos_token=</s> pad_token_id=0",
        "--moe-token-dispatcher-type alltoall --json-key text --use-auth-token --lr 1",
        "PWD=/home/me TOKENIZERS_PARALLELISM=false forward_pass=2",
        "http://example.com:8080/pkg@1.0 blocks.1.attn.key.weight: not finite",
    ],
)
def test_ordinary_text_is_kept(text):
    """The vocabulary of language models is not mistaken for secrets."""
    assert scrub_text(text) == text


def test_own_variables_are_hidden_wherever_they_appear(monkeypatch):
    """A secret variable's value goes even where nothing names it."""
    monkeypatch.setenv("MY_SERVICE_TOKEN", SECRET)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "a=b,x-team=other-value")
    assert scrub_text(f"refused {SECRET}, other-value") == "refused ***, ***"


def test_nested_values_lose_secrets_by_name():
    """Keys, flags in an argument list and name-value pairs all mark their value."""
    value = {
        "logger": {"api_key": SECRET, "credentials": {"x": SECRET}, "use_auth_token": True},
        "argv": ["--token", SECRET, "--lr", "1"],
        "env": [{"name": "HF_TOKEN", "value": SECRET}],
    }
    assert scrub(value) == {
        "logger": {"api_key": "***", "credentials": "***", "use_auth_token": True},
        "argv": ["--token", "***", "--lr", "1"],
        "env": [{"name": "HF_TOKEN", "value": "***"}],
    }


def test_any_value_becomes_packable():
    """Objects, numpy numbers, huge integers and undecodable text all survive MessagePack."""
    mode = enum.Enum("Mode", {"FAST": "fast"}, type=str).FAST
    value = {
        1: Path("/a"),
        "n": np.float32(2),
        "o": object(),
        "f": len,
        "big": 2**70,
        "t": "\udcff",
        "e": mode,
    }
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(scrub(value))) == {
        "1": "/a",
        "n": 2.0,
        "o": "object",
        "f": "len",
        "big": hex(2**70),
        "t": "\\udcff",
        "e": "fast",
    }


def test_depth_and_size_are_bounded():
    """A cycle, a value that fans out and a long text all end."""
    cycle = []
    cycle += [cycle] * 9
    assert json.dumps(scrub(cycle)).count(",") < 2 * MAX_VALUES
    assert len(scrub("x" * 100_000)) == MAX_TEXT_CHARS + 3


@pytest.mark.parametrize("unit", ["a", "a=", "://a:", "token='", "-", "eyJaaaaaaaaa", "--token "])
def test_repetitive_text_does_not_stall(unit):
    """Work is linear: quadratic work on this much text would run into the suite's timeout."""
    assert scrub_text(unit * (300_000 // len(unit)) + f"\n\nx\npassword={SECRET}").endswith("***")


SECRET_NAMES = """TF_TOKEN_app_terraform_io HF_TOKEN_ALICE GITHUB_TOKEN_ci storage.s3_key r2Key gcs-key
    minio_key storage_key anthropic_key azure_storage_account_key postgres_pass ssh_key_b64 API_KEY_V2
    db_creds"""
PLAIN_NAMES = """tokenizer max_tokens sort_key key_dim cache_key text_key image_key input_key
    num_key_value_heads layer1_key token_budget pad_token_id HF_TOKEN_PATH moe_token_dispatcher_type
    TF_TOKENIZER_THREADS"""


def test_names_tell_secrets_from_the_vocabulary_of_models():
    found = scrub(dict.fromkeys([*SECRET_NAMES.split(), *PLAIN_NAMES.split()], SECRET))

    assert [name for name, value in found.items() if value != SECRET] == SECRET_NAMES.split()


KEY = "Zq8x7Lm2Pv9Rt4Ky6Wb3"


def test_under_a_name_that_only_hints_the_value_decides():
    names = "pinecone_key obs.sk KEY_OPENAI WANDB_TOKEN_team hf_tokens db_pw"
    hidden = [
        *({name: KEY} for name in names.split()),
        {"openai_keys": ["none", KEY]},
        {"key": "HF_TOKEN", "value": KEY},
        ["-token", KEY],
        f"train.py --judge-key {KEY}",
        f"wandb login {KEY}",
        f"curl -u me:{KEY} host",
        f"https://chat.example.com/api/webhooks/1/{KEY}",
    ]
    plain = {
        "monitor_key": "validation/acc_top1_epoch",
        "token_model": "meta-llama/Llama-3.1-8B-Instruct",
        "max_tokens": 4096,
        "think_token": "<think>",
        "n_token": 50,
    }

    assert [each for each in hidden if KEY in str(scrub(each))] == []
    assert scrub(plain) == plain
