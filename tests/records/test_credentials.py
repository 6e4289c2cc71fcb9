import subprocess

import pytest

from torchrig._records.credentials import for_a_shell, masked

HF = "hf_" + "a1B2" * 9


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("--hub-token=abc", "--hub-token=***"),
        ("--hub-token abc -q", "--hub-token *** -q"),
        ("--wandbApiKey=abc", "--wandbApiKey=***"),
        ("--openai-key abc", "--openai-key ***"),
        ("--db_password=a=b", "--db_password=***"),
        ("--client-secret-value=abc", "--client-secret-value=***"),
        ("-o hub_token=abc", "-o hub_token=***"),
        ("--env=HF_TOKEN=abc,A=1", "--env=HF_TOKEN=***,A=1"),
        ("--db=postgres://me:p@ss@db/x", "--db=postgres://***@db/x"),
        (
            "--url https://a.invalid/f?v=1&X-Amz-Signature=abc&w=2",
            "--url https://a.invalid/f?v=1&X-Amz-Signature=***&w=2",
        ),
        ('--config={"token":"abc"}', '--config={"token":"***"}'),
        ("--db=postgres://me:a/b@db/x", "--db=postgres://***@db/x"),
        ("--db=http://db:80/x@1", "--db=http://db:80/x@1"),
        ("--dsn=password=a&b;c", "--dsn=password=***"),
        (f"-H {HF}", "-H ***"),
    ],
)
def test_a_credential_is_masked(typed, kept):
    assert masked(typed.split()) == kept.split()


@pytest.mark.posix
def test_one_in_a_header_or_with_a_variables_value_is_masked(monkeypatch):
    monkeypatch.setenv("MY_SECRET", "open sesame")
    assert masked(["Authorization: Token abc"]) == ["Authorization: ***"]
    assert masked(["--header", "X-Id: Bearer abcdefgh", "--with=open sesame"]) == [
        "--header",
        "X-Id: Bearer ***",
        "--with=***",
    ]
    assert for_a_shell(["--with=open sesame"]) == '--with="${MY_SECRET:?}"'


@pytest.mark.parametrize(
    "typed",
    [
        "--max-tokens=5 --tokenizer gpt2 --pad-token=<pad> --sort-key name --monkey=1",
        "--use-auth-token -q",
        "--use-auth-token test_secret.py::test_password[key=1]",
        "--token=test_secret.py",
        "-k token --deselect=test_password.py::test_a",
        "--url=https://a.invalid/f@v1",
    ],
)
def test_other_arguments_stay(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test_secret.py").touch()
    assert masked(typed.split()) == typed.split()


@pytest.mark.posix
def test_a_command_takes_credentials_from_variables_and_fails_without_them():
    words = ["printf", "%s|", "", "it's $HOME", "--hub-token=abc", "--u=https://a:b@c.invalid/d e"]
    command = for_a_shell(words)
    assert "abc" not in command
    given = {"HUB_TOKEN": "abc", "URL_CREDENTIALS": "a:b"}
    assert (
        subprocess.check_output(command, shell=True, env=given, text=True).split("|")[:-1]
        == words[2:]
    )
    assert subprocess.run(command, shell=True, env={}, capture_output=True).returncode != 0
