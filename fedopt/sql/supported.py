"""The allow list of the arguments in sqlglot's syntax tree that the binder reads.

Each node type that the binder inspects is listed with the arguments that it understands. Nodes of other
types are written back as SQL whole, which `roundtrip` has checked.
"""

from sqlglot import exp

_OPERANDS = "this expression"
_ARGUMENT_NAMES: dict[type[exp.Expr], str] = {
    exp.Select: "expressions from_ joins where group having windows qualify distinct order limit offset",
    exp.Table: "this db alias joins",
    exp.Subquery: "this alias",
    exp.TableAlias: "this columns",
    exp.Join: "this on using side kind method",
    exp.Group: "expressions all",
    exp.Distinct: "expressions on",
    exp.Order: "this expressions",
    exp.Ordered: "this desc nulls_first",
    exp.Limit: "expression",
    exp.Offset: "expression",
    exp.Star: "except_ replace rename",
    exp.Alias: "this alias",
    exp.Column: "this table db catalog",
    exp.Identifier: "this quoted",
    exp.Literal: "this is_string",
    exp.Window: "this partition_by order spec alias over",
    exp.WindowSpec: "kind start start_side end end_side exclude",
    exp.Anonymous: "this expressions",
    exp.Tuple: "expressions",
    exp.Is: "this expression negate",
    exp.In: "this expressions query field",
    exp.Between: "this low high",
    exp.Case: "this ifs default",
    exp.If: "this true",
    exp.Cast: "this to",
    exp.Div: "this expression typed safe",
    exp.DPipe: "this expression safe",
    **dict.fromkeys((exp.From, exp.Where, exp.Having, exp.Qualify, exp.Exists), "this"),
    **dict.fromkeys((exp.Paren, exp.Not, exp.Neg), "this"),
    **dict.fromkeys((exp.And, exp.Or, exp.Add, exp.Sub, exp.Mul, exp.IntDiv, exp.Mod), _OPERANDS),
    **dict.fromkeys((exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE), _OPERANDS),
    **dict.fromkeys((exp.NullSafeEQ, exp.NullSafeNEQ), _OPERANDS),
    **dict.fromkeys((exp.Collate, exp.Dot, exp.Filter, exp.WithinGroup), _OPERANDS),
}
_ARGUMENTS = {node_type: frozenset(names.split()) for node_type, names in _ARGUMENT_NAMES.items()}


def find_unsupported_argument(tree: exp.Expr) -> tuple[exp.Expr, str] | None:
    """Return the first node of `tree` with a clause or modifier that the binder would ignore, or None.

    The second result is the key of that clause in the sqlglot node's `args`. Only the node types in the allow
    list `_ARGUMENTS` are checked.
    """
    for node in tree.walk():
        supported = _ARGUMENTS.get(type(node))
        if supported is None:
            continue
        for name, value in node.args.items():
            if value and name not in supported:
                return node, name
    return None
