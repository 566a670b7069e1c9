"""Secrets in SQL, table options and environment variables are masked in errors and logs."""

import logging
import pickle
import traceback

import pytest

import fedopt
from fedopt.common import redaction
from fedopt.plan.table_options import TableOptions

SECRET = "Zq7xW9pL2Xy4Kd"
DECLARATION = (
    "CREATE TABLE t (v INT) WITH (connector = 'kafka', topic = 't',\n"
    f"  'properties.sasl.password' = '{SECRET}', format = 'json');\nSELECT v FROM t"
)


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(redaction, "_registered", {})


def format_error_chain(sql, inputs=None):
    """Return every message and repr in the chain, including suppressed contexts."""
    with pytest.raises(fedopt.Error) as caught:
        fedopt.optimize(sql, inputs).execute().run()
    messages = []
    error = caught.value
    while error:
        messages += [repr(error), *traceback.format_exception_only(error)]
        error = error.__cause__ or error.__context__
    return "\n".join(messages)


def assert_no_secret(text):
    fragments = {SECRET[start : start + 4].lower() for start in range(len(SECRET) - 3)}
    assert not [fragment for fragment in fragments if fragment in text.lower()], text


def test_no_single_character_typo_reveals_a_password():
    """No script names a broker, so each one fails before it connects."""
    name_start = DECLARATION.index("password")
    secret_start = DECLARATION.index(SECRET)
    for offset in range(DECLARATION.index("WITH"), len(DECLARATION)):
        if name_start <= offset < name_start + len("password"):
            continue  # The option would no longer be named as a secret.
        edits = [("", 1), ("'", 0), ('"', 0), (")", 0)]
        if secret_start <= offset < secret_start + len(SECRET):
            edits += [("', ", 0), ("' $", 0), ("');", 0)]
        for inserted, deleted_count in edits:
            sql = DECLARATION[:offset] + inserted + DECLARATION[offset + deleted_count :]
            assert_no_secret(format_error_chain(sql))


@pytest.mark.parametrize(
    "sql",
    [
        f"CREATE TABLE t WITH ('properties.sasl.password' = '{SECRET * 20}' x); FROM t",
        f"CREATE TABLE t WITH (properties.sasl.password = {SECRET} x); FROM t",
        f"CREATE TABLE t WITH ('properties.sasl.password' '{SECRET}' format = 'json'); FROM t",
        f"CREATE TABLE t WITH ('properties.sasl.password={SECRET}' = 'x'); FROM t",
        f"CREATE TABLE t WITH ('properties.ssl.key.pem' = 'first line\n{SECRET}' x); FROM t",
        f"CREATE TABLE t WITH (x = '-----BEGIN PRIVATE KEY-----\n{SECRET}' x); FROM t",
        f"CREAT TABLE t WITH ('properties.sasl.password' = \"{SECRET}\"); FROM t",
        f"CREATE SECRET (TYPE s3, KEY_ID 'id', SECRET '{SECRET}'); SELECT 1",
        f"SET s3_secret_access_key = '{SECRET}'; SELECT 1",
        f"ATTACH 'user=u password={SECRET}' AS other",
        f"FROM 'unknown://user:{SECRET}@127.0.0.1/a.csv'",
        f"FROM 'unknown://user:a/b@{SECRET}@127.0.0.1/a.csv'",
        f"FROM 'unknown://{SECRET}@127.0.0.1/a.csv'",
        f"FROM 'unknown://127.0.0.1/a.csv?x=1&X-Amz-Signature={SECRET}'",
        f"CREATE TABLE t WITH (path = 'unknown://user:{SECRET}@127.0.0.1/a.csv'); INSERT INTO t SELECT 1",
    ],
)
def test_errors_mask_literal_secrets(sql):
    assert_no_secret(format_error_chain(sql))


@pytest.mark.parametrize("option", ["connector", "format", "skip", "idle_timeout", "encoding", "path"])
def test_errors_name_the_variable_and_not_its_value(working_directory, monkeypatch, option):
    (working_directory / "a.csv").write_text("v\n1\n")
    monkeypatch.setenv("SETTING", SECRET)
    options = {"path": "a.csv", option: "${SETTING}"}
    clause = ", ".join(f"{key} = '{value}'" for key, value in options.items())
    messages = format_error_chain(f"CREATE TABLE t WITH ({clause}); FROM t")
    assert_no_secret(messages)
    assert "${SETTING}" in messages


def test_excerpt_keeps_other_text_and_its_caret():
    sql = f"CREATE TABLE t WITH (password = '{SECRET}', a = 'b' c); FROM t"
    with pytest.raises(fedopt.SqlError) as caught:
        fedopt.optimize(sql)
    _, line, caret = str(caught.value).splitlines()
    assert "password = '***', a = 'b' c" in line
    assert line[caret.index("^") :].startswith("a = 'b' c")


def test_columns_with_secret_names_are_shown():
    messages = format_error_chain("SELECT token, tokn FROM t", {"t": [{"token": 1}]})
    assert "SELECT token, tokn FROM t" in messages


def test_log_records_mask_whole_and_truncated_secrets(caplog):
    assert TableOptions({"password": SECRET})["password"] == SECRET
    logging.getLogger("fedopt").warning("Rejected %s, then %s…", SECRET, SECRET[:9])
    assert caplog.messages == ["Rejected ***, then ***…"]


def test_variables_are_expanded_when_read(monkeypatch):
    monkeypatch.setenv("PASSWORD", SECRET)
    options = TableOptions({"password": "${PASSWORD}"}) | {"token": "literal"}
    assert options["password"] == SECRET
    assert repr(options) == "{'password': '${PASSWORD}', 'token': '***'}"
    assert SECRET.encode() not in pickle.dumps(options)


def test_binding_needs_no_variable_of_the_connector_it_replaces():
    sql = DECLARATION.replace(SECRET, "${FEDOPT_UNSET_VARIABLE}")
    assert fedopt.optimize(sql, {"t": [{"v": 1}]}).execute().to_arrow_table().to_pylist() == [{"v": 1}]
