"""What counts as a credential, and what only looks like one."""

import enum
import logging
import traceback

import pytest

import distckpt
from distckpt.redaction import public_url, redact, redact_values

MARK = "mArk3dCr3dential"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("got https://me:a/b?c@host/a b.pth?sig=abc twice", "got https://host/a b.pth twice"),
        (f"https://{MARK}@host/x", "https://host/x"),
        (f"simplecache::s3://{MARK}@bucket/x", "simplecache::s3://bucket/x"),
        (f'{{"url": "https://host/x?sig={MARK}", "lr": 1}}', '{"url": "https://host/x", "lr": 1}'),
        (f"hf_token: {MARK}\nlr: 0.1\n", "hf_token: REDACTED\nlr: 0.1\n"),
        ("db:\n  password: hunter2\n", "db:\n  password: REDACTED\n"),
        ("password = 'two words'", "password = 'REDACTED'"),
        (f'{{"apiKey":"{MARK}","a":1}}', '{"apiKey":"REDACTED","a":1}'),
        (f'{{"args": "{{\\"token\\": \\"{MARK}\\"}}"}}', '{"args": "{\\"token\\": \\"REDACTED\\"}"}'),
        (f"Namespace(neptune_token='{MARK}', lr=1)", "Namespace(neptune_token='REDACTED', lr=1)"),
        (f'os.environ["HF_TOKEN"] = "{MARK}"', 'os.environ["HF_TOKEN"] = "REDACTED"'),
        (f'os.getenv("HF_TOKEN", "{MARK}")', 'os.getenv("HF_TOKEN", "REDACTED")'),
        (f'    hub_token: str = "{MARK}"', '    hub_token: str = "REDACTED"'),
        (f"train.py --hf-token {MARK} --lr 1", "train.py --hf-token REDACTED --lr 1"),
        (f"['train.py', '--api_key', '{MARK}']", "['train.py', '--api_key', 'REDACTED']"),
        (f"key: 'AWS_SECRET_ACCESS_KEY={MARK} x'", "key: 'AWS_SECRET_ACCESS_KEY=REDACTED x'"),
        (f"Authorization: Bearer {MARK}", "Authorization: Bearer REDACTED"),
        (f"login('hf_{MARK * 2}')", "login('REDACTED')"),
        (f"k: |\n-----BEGIN PRIVATE KEY-----\n{MARK}\n-----END PRIVATE KEY-----\n", "k: |\nREDACTED\n"),
    ],
)
def test_a_credential_goes_and_the_rest_stays(text, expected):
    assert redact(text) == expected
    assert redact(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "https://host:8080/model@v2",
        "abfss://container@account.dfs.core.windows.net/run and hf://gpt2@main",
        "Is s3://bucket/run the run? Then resume it.",
        '{"url":"http://host:80","mail":"a@b.org"}',
        "pad_token: '<|reserved_special_token_250|>'\neos_token: </s>\nmax_tokens: 1000000\nunk_token: '[UNK]'",
        "loss_per_token: 0.12345678 time_per_token=1.234567e-05 metric_key: validation_accuracy_top1",
        "model lacks ['cls_token', 'pos_embed1'], and model/mask_token: expected torch.float32",
        "token: ${oc.env:HF_TOKEN}\nhub_token: null\nuse_auth_token: true\npassword: ???",
        "from_pretrained(name, token=hf_token); token = os.environ['HF_TOKEN']; login(token=args.hf_token)",
        "tokenizer.pad_token = tokenizer.eos_token",
        "the password is wrong, or the token expired\r\n",
    ],
)
def test_what_only_looks_like_one_stays(text):
    assert redact(text) == text


def test_the_value_of_a_variable_is_found_anywhere_but_leaves_a_location_usable(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", MARK)
    assert redact(f"logging in with {MARK}.") == "logging in with REDACTED."
    assert public_url(f"s3://{MARK}/run") == f"s3://{MARK}/run"


def test_a_plain_word_in_a_variable_is_not_sought_elsewhere(monkeypatch):
    monkeypatch.setenv("HF_SECRET", "huggingface")
    assert redact_values({"base": "/cache/huggingface/gpt"}) == {"base": "/cache/huggingface/gpt"}


def test_python_code_keeps_its_variables():
    code = "token = next_token\nself.api_key = api_key\ndef embed(token: torch.Tensor): ...\n"
    assert redact(code, is_python=True) == code
    code = f"# API_KEY={MARK} python train.py\npassword = 'swordfish'"
    assert redact(code, is_python=True) == "# API_KEY=REDACTED python train.py\npassword = 'REDACTED'"


def test_a_config_keeps_all_but_its_credentials():
    config = {"hf_token": MARK, "eos_token": "<eos>", "nested": [{"url": f"https://a:{MARK}@host", "size": 3}]}
    assert redact_values(config) == config | {"hf_token": "REDACTED", "nested": [{"url": "https://host", "size": 3}]}
    assert redact_values(enum.Enum("Method", {"LORA": "lora"}, type=str).LORA) == "lora"


def test_logs_and_errors_need_not_ask(caplog):
    def fetch(source):
        raise OSError(f"refused: https://host/x?sig={MARK}")

    distckpt.register_scheme("refusing://", fetch, force=True)
    with pytest.raises(distckpt.CheckpointError, match="refused: https://host/x") as caught:
        distckpt.weights.open_source(f"refusing://{MARK}@name")
    try:
        fetch("")
    except OSError:
        logging.getLogger("distckpt").exception("at %s", f"https://{MARK}@host")
    assert "at https://host" in caplog.text
    assert "OSError: refused" in caplog.text
    assert MARK not in caplog.text + repr(caught.value) + "".join(traceback.format_exception(caught.value))
