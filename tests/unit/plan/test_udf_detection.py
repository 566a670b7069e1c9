"""`is_udf_call` recognizes calls of Python UDFs, and ignores text that only resembles one."""

from fedopt.common.duckdb_connection import PythonUdf, SessionContext
from fedopt.plan.expressions import Column, is_udf_call, make_call
from fedopt.plan.types import BIGINT


def test_only_a_call_of_a_registered_function_is_a_udf_call():
    udf = PythonUdf("u", ("BIGINT",), "BIGINT", lambda values: values, is_vectorized=True)
    context = SessionContext(functions=(udf,))

    def build_call(prefix, suffix):
        return make_call("", (prefix, suffix), [Column("v", BIGINT)], context=context)

    assert is_udf_call(build_call("u(", ")"))
    assert is_udf_call(build_call("list_transform([", "], lambda x: U(x))"))
    assert not is_udf_call(build_call("round(", ")"))
    assert not is_udf_call(build_call("concat(", ", 'u(')"))
