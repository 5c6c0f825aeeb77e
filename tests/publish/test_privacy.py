"""A record holds only what its page uses, and no credential. Every value here is made up."""

import base64
import json

import numpy as np
import pytest
from nbformat.v4 import new_code_cell

from helpers.publish.notebooks import data_of
from helpers.publish.project import Project
from helpers.publish.records.reads import reads_in
from helpers.publish.records.record_data import encode
from helpers.publish.records.runs import Run
from helpers.publish.run.credentials import Credentials, credentials_in
from helpers.publish.run.parameters import had_parameters
from helpers.publish.run.runner import run_case

PASSWORD = "madeup99pw"
PRIVATE = {name: f"private {name} text" for name in ("unshown", "early", "entry", "field", "bound")}
GIVEN = {"api_key": "q7z", "label": "postgres://app:madeup-db-pass@db.invalid/x", "size": 4}
CELLS = dict(
    load="import json, os, types, ipywidgets\nprivate = json.load(open('private.json'))\n"
    "unshown, prompt, row = private['unshown'], private['early'], private['bound']\n"
    "config = {'lr': 0.5, 'prompt': private['entry'], 'login': os.environ['DB_PASSWORD']}\n"
    "request = types.SimpleNamespace(length=7, prompt=private['field'])\n"
    "raw = config['login'].encode()\nos.environ['LATE_TOKEN'] = 'etal-si-siht'[::-1]",
    replace="prompt, api_key = 'public', api_key\nprint(label, raw, os.environ['LATE_TOKEN'])",
    present="for row in 'ab':\n    print(row, prompt, config['lr'], request.length)",
    present_secrets="print(len(raw), len(api_key))",
    widgets="display(ipywidgets.Text(config['login']), ipywidgets.Password(private['unshown']))\n"
    "claim('login', 'S.', {config['login']: 1}, Condition('any', bool))",
    fail="raise ValueError('x' * 394 + config['login'])",
)


@pytest.fixture(scope="module")
def made(shared_casebook):
    shared_casebook.write("private.json", json.dumps(PRIVATE))
    shared_casebook.case("one", **CELLS)
    project = Project(shared_casebook.root, shared_casebook.root / "_build")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DB_PASSWORD", PASSWORD)
        patch.chdir(project.root)
        run_case(project, "one", project.runs, GIVEN)
    return project, Run.find(project.runs, "one")


def test_nothing_private_is_anywhere_in_the_file(made):
    project, run = made
    text = (project.runs / "one.ipynb").read_text()
    as_bytes = base64.urlsafe_b64encode(PASSWORD.encode()).decode()
    secrets = [*PRIVATE.values(), "madeup", as_bytes, "this-is-late", "'q7z'", '"q7z']
    assert [secret for secret in secrets if secret in text] == []
    assert run.facts.problem.startswith("cell fail: ValueError: xxx")


def test_what_the_page_reads_is_kept_and_a_credential_is_named(made):
    _, run = made
    data = {name: entry for cell in run.notebook.cells for name, entry in data_of(cell).items()}
    kept = {name for name, entry in data.items() if "value" in entry}
    assert kept == {"prompt", "config", "request"}
    assert data["config"]["value"] == {"dict": [["lr", 0.5]]}
    assert [name for _, name, _ in run.unpresentable()] == ["api_key", "raw"]


def test_a_hidden_parameter_is_still_told_from_another(made):
    project, run = made
    url = "postgres://app:[hidden]@db.invalid/x"
    assert run.facts.parameters == {"api_key": "[hidden]", "label": url, "size": 4}
    assert had_parameters(run, project, GIVEN)
    for other in ({"api_key": "q7y"}, {"api_key": "[hidden]"}, {"size": 5}, {"more": 1}):
        assert not had_parameters(run, project, GIVEN | other)
    assert not had_parameters(run, project, {"size": 4})


@pytest.mark.parametrize(
    ("cells", "read"),
    [
        (["x = 1\nprint(x)"], []),
        (["x = 1", "print(x)"], []),
        (["print([x for x in 'ab'], lambda y: y)"], []),
        (["def f(x):\n    y = 1\n    return x + y\nf(1)"], []),
        (["with open('f') as x:\n    print(x)\ndel y"], []),
        (["if c:\n    x = 1\nelse:\n    x = 2\nprint(x)"], []),
        (["def f():\n    return x"], []),
        (["def f():\n    return x", "f()"], ["x"]),
        (["if c:\n    x = 1\nprint(x)"], ["x"]),
        (["try:\n    x = 1 / 0\nexcept Exception:\n    pass\nx"], ["x"]),
        (["x += 1\ny = [y for y in y]"], ["x", "y"]),
        (["f'{x.a[0]}', y.get('k', 0)"], ["x.a[0]", "y['k']"]),
        (["x['a'][c] = y[c]"], ["x['a']", "y"]),
    ],
)
def test_what_present_cells_read(cells, read):
    measuring = new_code_cell(), {"x": {"value": 1}, "y": {"value": 2}}
    present = [(new_code_cell(code, metadata={"tags": ["present"]}), {}) for code in cells]
    reads = reads_in([measuring, *present])
    assert [one.name + "".join(access) for one in reads for access in one.accesses] == read


def is_refused(value, name="value"):
    stored = json.loads(json.dumps(encode(value, 10**7)))
    return Credentials([PASSWORD]).are_in_variable(name, stored)


@pytest.mark.parametrize(
    "value",
    [
        *(f"user {PASSWORD}!", PASSWORD.encode(), PASSWORD.encode("utf-16"), {PASSWORD: 1}),
        *(list(PASSWORD.encode()), np.array(list(PASSWORD.encode())), np.array([PASSWORD])),
        *(np.frombuffer(PASSWORD.encode(), np.uint8), base64.b64encode(PASSWORD.encode())),
        *(KeyError(PASSWORD), {"api_key": "abc"}, "hf_" + "a" * 34, b"sk-madeup-0000AAAA1111"),
        *("redis://:abc@db.invalid", "https://db.invalid/x?token=0123456789"),
    ],
    ids=repr,
)
def test_a_credential_is_found_in_any_form(value):
    assert is_refused(value)


def test_ordinary_data_is_no_credential():
    noise = np.random.default_rng(0).integers(0, 256, 10**6, dtype=np.uint8)
    texts = ["password", "is", "ssh://git@db.invalid:22/x", "task-specific-fine-tuning-2024"]
    assert not is_refused([noise, texts, {"key": "q_proj", "token": "the"}], "token")


@pytest.mark.parametrize(
    "name", ["DB_PASSWORD", "PGPASSWORD", "HF_TOKEN", "OPENAI_API_KEY_2", "MYSQL_PWD", "authToken"]
)
def test_these_names_hold_credentials(name):
    assert credentials_in({name: PASSWORD}) == {PASSWORD}


def test_settings_are_no_credentials():
    settings = dict(
        TOKENIZERS_PARALLELISM="false",
        KEYTIMEOUT="1",
        HF_HUB_DISABLE_IMPLICIT_TOKEN="True",
        TOKEN_LIMIT="131072",
        GIT_AUTHOR_NAME="A. N. Author",
        SSH_AUTH_SOCK="/run/agent",
        PWD="/home/author",
        tokenizer="openai-community/gpt2",
        key_dtype="bfloat16",
        eos_token="<|endoftext|>",
    )
    assert credentials_in(settings) == set()


def test_a_numeric_password_leaves_other_numbers_alone():
    masked = Credentials(["123456"]).masked("pin 123456, loss 0.123456, 91234567")
    assert masked == "pin [hidden], loss 0.123456, 91234567"
