"""No connection setting reaches an error, a log record or standard error through librdkafka."""

import logging
import traceback

import pytest
from support.kafka_broker import ScriptedKafkaCluster

import fedopt

TOKEN = "Zq7Xw"
"""A short secret that occurs inside longer values, so that redacting only whole values would miss it."""
OAUTH_SETTINGS = {
    "security.protocol": "SASL_PLAINTEXT",
    "sasl.mechanism": "OAUTHBEARER",
    "enable.sasl.oauthbearer.unsecure.jwt": "true",
    "sasl.oauthbearer.config": f"principal=reports {TOKEN}=1",
}


@pytest.mark.parametrize("statement", ["FROM t", "INSERT INTO t SELECT 1 AS n"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"security.protocol": TOKEN}, r"properties\.security\.protocol: invalid value"),
        ({"sasl.pasword": TOKEN}, r"properties\.sasl\.pasword: librdkafka has no such setting"),
        ({"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": TOKEN}, "mechanism is not supported"),
        ({"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN"}, r"sasl\.username.* missing"),
        ({"security.protocol": "SSL", "ssl.ca.location": f"{TOKEN}.pem"}, r"location: the file cannot"),
        (OAUTH_SETTINGS, "Cannot reach"),
        ({"debug": "all", "client.id": TOKEN, "sasl.username": TOKEN}, "Cannot reach.*connection refused"),
    ],
    ids=["value", "name", "mechanism", "credentials", "path", "oauth", "debug"],
)
@pytest.mark.usefixtures("working_directory")
def test_failure_names_its_cause_and_no_setting(statement, settings, expected, caplog, capfd):
    caplog.set_level(logging.DEBUG, "fedopt")
    cluster = ScriptedKafkaCluster()
    options = {f"properties.{name}": value for name, value in settings.items()}
    sql = cluster.declare_table("n INT", reconnect_timeout="300 ms", **options) + statement
    cluster.close()
    with pytest.raises(fedopt.Error, match=expected) as caught:
        fedopt.optimize(sql).execute().run()
    output = "".join([*traceback.format_exception(caught.value), caplog.text, *capfd.readouterr()])
    assert TOKEN.lower() not in output.lower()
    assert cluster.bootstrap_address not in output
