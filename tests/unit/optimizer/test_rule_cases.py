"""Golden tests that show the plan before and after each rewrite rule.

`rule_cases/RULE.txt` has the cases of the rule of that name, over the tables of `support.logical_plans`.
A case is a `#` title, followed by sections:

-- options    Any of `unbounded`, `changelog`, `rejects` and `partitioned`.
-- running    For a multi-query rule, a query whose operators are already deployed.
-- query      SQL. A multi-query rule takes several queries, separated by blank lines.
-- before     The plan that the rule receives, or the final plan if a multi-query or parallel rule skips it.
-- after      The plan that it returns, or `unchanged` if a guard stops it.

To regenerate `before` and `after`, run `PYTHONPATH=tests python tests/unit/optimizer/test_rule_cases.py`, and
review the diff.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from support.logical_plans import bind_normalized_plan, bind_plan

from fedopt.engines.registry import get_engine
from fedopt.optimizer.multi_query.merge_queries import merge_queries
from fedopt.optimizer.multi_query.subplan_matching import ScanDropPolicy
from fedopt.optimizer.rules.driver import RuleApplication, apply_rules, list_normalization_rules
from fedopt.optimizer.rules.parallelize import (
    enumerate_parallel_forms,
    parallelize_all,
    push_below_gather,
    substitute_parallel_form,
)
from fedopt.plan.nodes import Aggregate, Gather, LogicalPlan, Scan, map_nodes, walk_post_order
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import build_stages
from fedopt.plan.plan_text import format_plan

CASE_FILES = sorted((Path(__file__).parent / "rule_cases").glob("*.txt"))
UNCHANGED = "unchanged"
MULTI_QUERY_RULES = {
    "add_checks_digests",
    "split_filters",
    "share_across_queries",
    "reslice_aggregates",
    "reuse_running_fragments",
    "merge_adjacent_filters",
}
PARALLELIZATION_RULES = {"parallelize_all", "substitute_parallel_form", "push_below_gather", "order_gathers"}


@dataclass(frozen=True)
class RuleCase:
    rule_name: str
    title: str
    sections: dict[str, str]

    def has_option(self, name: str) -> bool:
        return name in self.sections.get("options", "").split()


def read_cases(path: Path) -> list[RuleCase]:
    cases = []
    for title, body in re.findall(r"^# (.*)\n((?:(?!# ).*\n)*)", path.read_text(), re.MULTILINE):
        _, *names_and_texts = re.split(r"^-- (\w+)\n", body, flags=re.MULTILINE)
        sections = dict(zip(names_and_texts[::2], map(str.strip, names_and_texts[1::2]), strict=True))
        cases.append(RuleCase(path.stem, title, sections))
    assert cases, f"{path.name} has no case. Start each with a `# title` line and a `-- query` line."
    return cases


def run_normalization_rule(case: RuleCase) -> RuleApplication:
    is_unbounded = case.has_option("unbounded")
    rules = list_normalization_rules(
        get_engine(EngineId.SPE), is_unbounded=is_unbounded, force_changelog=case.has_option("changelog")
    )
    index = [rule.name for rule in rules].index(case.rule_name)
    before = apply_rules(bind_plan(case.sections["query"], is_unbounded=is_unbounded), rules[:index])
    return RuleApplication(case.rule_name, before, apply_rules(before, [rules[index]]))


def run_multi_query_rule(case: RuleCase, observer) -> LogicalPlan:
    def merge_scripts(scripts, running, observer=None):
        queries = {
            f"q{number}": bind_normalized_plan(sql, is_unbounded=case.has_option("unbounded"))
            for number, sql in enumerate(scripts.split("\n\n"), 1)
        }
        policy = ScanDropPolicy(case.has_option("unbounded"), case.has_option("rejects"))
        return merge_queries(queries, running, lambda _: policy, observer)[0]

    running = []
    if "running" in case.sections:
        stages = build_stages(merge_scripts(case.sections["running"], []))
        running = [Fragment(EngineId.SPE, stage) for stage in stages[:-1]]
    return merge_scripts(case.sections["query"], running, observer)


def run_parallelization_rule(case: RuleCase, observer) -> LogicalPlan:
    plan = bind_normalized_plan(case.sections["query"])
    if case.has_option("partitioned"):

        def partition_scan(node):
            is_partitioned = isinstance(node, Scan) and node.source == "events"
            return Gather((node, replace(node))) if is_partitioned else node

        plan = replace(plan, root=map_nodes(plan.root, partition_scan))
    if case.rule_name == "push_below_gather":
        return push_below_gather(plan, includes_aggregates=True, observer=observer)
    if case.rule_name == "substitute_parallel_form":
        aggregate = next(node for node in walk_post_order(plan.root) if isinstance(node, Aggregate))
        *_, parallel_form = enumerate_parallel_forms(aggregate, 2)
        return substitute_parallel_form(plan, aggregate, parallel_form, observer)
    return parallelize_all(plan, 2, observer)


def run_rule(case: RuleCase) -> RuleApplication:
    """Return the first application of the rule. If it never changes the plan, that has the final plan."""
    if case.rule_name not in MULTI_QUERY_RULES | PARALLELIZATION_RULES:
        return run_normalization_rule(case)
    applications = []
    run_rules = run_multi_query_rule if case.rule_name in MULTI_QUERY_RULES else run_parallelization_rule
    final_plan = run_rules(case, applications.append)
    for application in applications:
        if application.rule_name == case.rule_name:
            return application
    return RuleApplication(case.rule_name, final_plan, final_plan)


def render_sections(case: RuleCase) -> dict[str, str]:
    application = run_rule(case)
    before = format_plan(application.before)
    after = format_plan(application.after)
    return case.sections | {"before": before, "after": UNCHANGED if after == before else after}


CASES = [case for path in CASE_FILES for case in read_cases(path)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule_name}: {case.title}")
def test_rule_rewrites_plan_as_shown(case):
    assert render_sections(case) == case.sections


def test_every_rule_has_a_case_that_it_rewrites():
    rules = list_normalization_rules(get_engine(EngineId.SPE), is_unbounded=False, force_changelog=False)
    expected_names = {rule.name for rule in rules} | MULTI_QUERY_RULES | PARALLELIZATION_RULES
    assert {case.rule_name for case in CASES if case.sections["after"] != UNCHANGED} == expected_names


def regenerate_case_files() -> None:
    for path in CASE_FILES:
        case_texts = []
        for case in read_cases(path):
            sections = "".join(f"-- {name}\n{text}\n" for name, text in render_sections(case).items())
            case_texts.append(f"# {case.title}\n{sections}")
        path.write_text("\n".join(case_texts))


if __name__ == "__main__":
    regenerate_case_files()
